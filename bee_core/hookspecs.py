"""The hooks. They run once, at load, and return descriptions: none is in the token loop.

A plugin is a module in the entry-point group `bee` that sets `BEE_CONTRACT` to the contract
version it was written for and marks its hooks with `hookimpl`.

The contract only grows. `CONTRACT_VERSION` rises when core gains something that a plugin may need,
and core loads plugins of every version up to its own. So a new field is keyword-only and has a
default, a new protocol member is optional, and a named tuple never changes. A name that has a
successor keeps working, with a `DeprecationWarning` that names it. A renamed flag stays as an
alias.
"""

from collections.abc import Sequence

import pluggy

from .contracts.backend import Backend
from .contracts.codec import Codec, CodecKernels
from .contracts.commands import Command
from .contracts.conversion import Converter
from .contracts.embedding import EmbedderType
from .contracts.media import MediaType
from .contracts.model import Architecture, Rewrite
from .contracts.options import Option
from .contracts.prompt_store import PromptStoreType
from .contracts.replies import ChatHandlerType, ReplyFormat
from .contracts.serving import ServerExtension
from .contracts.steering import GuardType
from .contracts.stores import ModelStore
from .contracts.strategy import ControllerType, StrategyType
from .contracts.vocabulary import Pretokenizer, TokenizerModel

CONTRACT_VERSION = 2

hookspec = pluggy.HookspecMarker("bee")
hookimpl = pluggy.HookimplMarker("bee")


@hookspec
def bee_options() -> Sequence[Option]:
    """Options of `Engine.load`, and so of every command that loads a model."""
    return ()


@hookspec
def bee_commands() -> Sequence[Command]:
    """Commands of the `bee` program."""
    return ()


@hookspec
def bee_architectures() -> Sequence[Architecture]:
    """Model families, by their GGUF name."""
    return ()


@hookspec
def bee_rewrites() -> Sequence[Rewrite]:
    """Changes to a described model, by the keys that call for them."""
    return ()


@hookspec
def bee_tokenizers() -> Sequence[TokenizerModel]:
    """Ways to turn text into tokens, by their GGUF name."""
    return ()


@hookspec
def bee_pretokenizers() -> Sequence[Pretokenizer]:
    """Ways in which byte-level vocabularies cut text into words, by their GGUF name."""
    return ()


@hookspec
def bee_converters() -> Sequence[Converter]:
    """Conversions from safetensors to GGUF, for `bee convert` and `-hf`."""
    return ()


@hookspec
def bee_backends() -> Sequence[Backend]:
    """Compute backends. Declaring one must not wake a device."""
    return ()


@hookspec
def bee_kv_codecs() -> Sequence[Codec]:
    """Cache types, each with its NumPy reference."""
    return ()


@hookspec
def bee_codec_kernels() -> Sequence[CodecKernels]:
    """Kernels for pairs of a codec and a backend."""
    return ()


@hookspec
def bee_strategies() -> Sequence[StrategyType]:
    """Ways to draft tokens."""
    return ()


@hookspec
def bee_controllers() -> Sequence[ControllerType]:
    """Ways to decide how much to draft."""
    return ()


@hookspec
def bee_guards() -> Sequence[GuardType]:
    """Watchers that may steer or stop a reply."""
    return ()


@hookspec
def bee_reply_formats() -> Sequence[ReplyFormat]:
    """Ways in which models write thoughts and tool calls."""
    return ()


@hookspec
def bee_chat_handlers() -> Sequence[ChatHandlerType]:
    """What applies those formats to a chat, and holds replies to grammars."""
    return ()


@hookspec
def bee_media_encoders() -> Sequence[MediaType]:
    """Ways to put images into a prompt."""
    return ()


@hookspec
def bee_embedders() -> Sequence[EmbedderType]:
    """Ways to run a file for vectors or scores, rather than for replies."""
    return ()


@hookspec
def bee_model_stores() -> Sequence[ModelStore]:
    """Places where models are kept under names, which then serve wherever a path does."""
    return ()


@hookspec
def bee_prompt_stores() -> Sequence[PromptStoreType]:
    """Places where prefilled prompts outlive an engine. The first is used."""
    return ()


@hookspec
def bee_server_extensions() -> Sequence[ServerExtension]:
    """More routes for `bee serve`, or something that answers in place of its engine."""
    return ()
