"""Bee: a local LLM engine for GGUF models."""
