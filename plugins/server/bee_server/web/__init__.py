"""HTTP itself: who may call, what a body may hold, and how answers and errors travel."""
