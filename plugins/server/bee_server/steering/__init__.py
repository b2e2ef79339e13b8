"""Steering a reply: the grammar that it must follow, and how long it may think."""
