"""Getting a model: GGUF files, downloads, conversion and the memory plan."""
