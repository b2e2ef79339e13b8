"""Host-side parts that every GPU backend needs."""
