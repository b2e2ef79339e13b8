"""The built-in architectures, one file each, and the parts that they are built from."""

from ..contracts.model import Architecture
from ..contracts.options import Option
from ..hookspecs import hookimpl
from . import llama, qwen2, qwen3, qwen3moe, qwen35, qwen35moe, rope


@hookimpl
def bee_architectures() -> list[Architecture]:
    return [
        Architecture("llama", llama.describe),
        Architecture("qwen2", qwen2.describe),
        Architecture("qwen3", qwen3.describe),
        Architecture("qwen3moe", qwen3moe.describe),
        # Qwen3-VL's language models differ only in RoPE's sections, which the header gives.
        Architecture("qwen3vl", qwen3.describe),
        Architecture("qwen3vlmoe", qwen3moe.describe),
        Architecture("qwen35", qwen35.describe),
        Architecture("qwen35moe", qwen35moe.describe),
    ]


@hookimpl
def bee_options() -> tuple[Option, ...]:
    return rope.OPTIONS
