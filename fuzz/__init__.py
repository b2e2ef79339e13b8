"""Coverage-guided fuzzing of Bee's parsers. README.md says how to run it."""

# Each is a module with `seeds()` and `check(data)`, and perhaps `mutate(data, random, raw)`.
HARNESSES = (
    "gguf_bytes", "gguf_model", "safetensors_bytes", "drafter_gguf", "drafter_zlab", "checkpoint",
    "prompt_lists", "tool_calls", "request_bodies",
)  # fmt: skip
