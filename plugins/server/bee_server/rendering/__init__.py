"""A model's Markdown, as a tree of elements that the chat page builds without parsing HTML."""
