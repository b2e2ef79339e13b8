"""One file for each way in which a model family writes thoughts and tool calls."""
