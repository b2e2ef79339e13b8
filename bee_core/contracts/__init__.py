"""The types that core and plugins exchange. Nothing here imports the rest of Bee."""
