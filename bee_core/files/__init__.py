"""Files other than models: paths that a user typed, their text, and what Bee keeps on disk."""

from .paths import cache_folder, expanded, resolved
from .prompt_lists import ListedPrompt, read_prompts
from .text import read_text
from .writing import read_checked, replacing, write_checked

__all__ = [
    "ListedPrompt",
    "cache_folder",
    "expanded",
    "read_checked",
    "read_prompts",
    "read_text",
    "replacing",
    "resolved",
    "write_checked",
]
