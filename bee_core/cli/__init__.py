"""The `bee` program: one module for each command."""
