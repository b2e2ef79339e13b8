"""The draft-verify-commit loop, and what it keeps: sequences, pages and checkpoints."""
