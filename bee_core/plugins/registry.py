"""Discovery: ask the built-ins and every installed plugin what they offer."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import attrs
import pluggy

from .. import hookspecs
from ..contracts.backend import REFERENCE_CODECS, Backend
from ..contracts.codec import Codec, CodecKernels
from ..contracts.commands import Command
from ..contracts.conversion import Converter
from ..contracts.embedding import EmbedderType
from ..contracts.errors import ConfigError, RequestError
from ..contracts.media import MediaType
from ..contracts.model import Architecture, Rewrite
from ..contracts.options import Option, Settings
from ..contracts.program import Encoding
from ..contracts.prompt_store import PromptStoreType
from ..contracts.replies import ChatHandlerType, ReplyFormat
from ..contracts.serving import ServerExtension
from ..contracts.steering import GuardType
from ..contracts.stores import ModelStore
from ..contracts.strategy import ControllerType, StrategyType
from ..contracts.vocabulary import Pretokenizer, TokenizerModel
from . import hints
from .settings import OptionTable

T = TypeVar("T")

BUILT_INS = (
    "bee_core.options",
    "bee_core.planning.options",
    "bee_core.models",
    "bee_core.builtin.vocabularies",
    "bee_core.builtin.converters",
    "bee_core.builtin.cpu",
    "bee_core.builtin.codecs",
    "bee_core.builtin.draft_model",
    "bee_core.builtin.fixed_controller",
    "bee_core.cli.commands",
)
# Each hook, the registry's table for it, and the type that it must return.
HOOKS: Mapping[str, tuple[str, type[Any]]] = {
    "bee_options": ("options", Option),
    "bee_commands": ("commands", Command),
    "bee_architectures": ("architectures", Architecture),
    "bee_rewrites": ("rewrites", Rewrite),
    "bee_tokenizers": ("tokenizers", TokenizerModel),
    "bee_pretokenizers": ("pretokenizers", Pretokenizer),
    "bee_converters": ("converters", Converter),
    "bee_backends": ("backends", Backend),
    "bee_kv_codecs": ("codecs", Codec),
    "bee_codec_kernels": ("kernels", CodecKernels),
    "bee_strategies": ("strategies", StrategyType),
    "bee_controllers": ("controllers", ControllerType),
    "bee_guards": ("guards", GuardType),
    "bee_reply_formats": ("reply_formats", ReplyFormat),
    "bee_chat_handlers": ("chat_handlers", ChatHandlerType),
    "bee_media_encoders": ("media", MediaType),
    "bee_embedders": ("embedders", EmbedderType),
    "bee_model_stores": ("stores", ModelStore),
    "bee_prompt_stores": ("prompt_stores", PromptStoreType),
    "bee_server_extensions": ("extensions", ServerExtension),
}


@attrs.frozen
class Plugin:
    name: str
    version: str
    offers: Mapping[str, tuple[Any, ...]] = attrs.field(factory=dict)  # Table name to its keys.
    fault: str = ""  # Why it was skipped.
    contract: int = hookspecs.CONTRACT_VERSION


@attrs.define
class Registry:
    """Everything on offer, by name. Each engine has its own: there is no global one."""

    plugins: list[Plugin] = attrs.field(factory=list)
    options: dict[str, Option] = attrs.field(factory=dict)
    commands: dict[str, Command] = attrs.field(factory=dict)
    architectures: dict[str, Architecture] = attrs.field(factory=dict)
    backends: dict[str, Backend] = attrs.field(factory=dict)
    codecs: dict[str, Codec] = attrs.field(factory=dict)
    kernels: dict[tuple[str, str], CodecKernels] = attrs.field(factory=dict)
    strategies: dict[str, StrategyType] = attrs.field(factory=dict)
    controllers: dict[str, ControllerType] = attrs.field(factory=dict)
    guards: dict[str, GuardType] = attrs.field(factory=dict)
    media: dict[str, MediaType] = attrs.field(factory=dict)
    rewrites: dict[str, Rewrite] = attrs.field(factory=dict, kw_only=True)
    tokenizers: dict[str, TokenizerModel] = attrs.field(factory=dict, kw_only=True)
    pretokenizers: dict[str, Pretokenizer] = attrs.field(factory=dict, kw_only=True)
    converters: dict[str, Converter] = attrs.field(factory=dict, kw_only=True)
    reply_formats: dict[str, ReplyFormat] = attrs.field(factory=dict, kw_only=True)
    chat_handlers: dict[str, ChatHandlerType] = attrs.field(factory=dict, kw_only=True)
    embedders: dict[str, EmbedderType] = attrs.field(factory=dict, kw_only=True)
    stores: dict[str, ModelStore] = attrs.field(factory=dict, kw_only=True)
    prompt_stores: dict[str, PromptStoreType] = attrs.field(factory=dict, kw_only=True)
    extensions: dict[str, ServerExtension] = attrs.field(factory=dict, kw_only=True)

    @classmethod
    def discover(cls, plugins: Iterable[object] = (), *, installed: bool = True) -> Registry:
        """The built-ins, the installed plugins unless told not to, and then `plugins`.

        An installed plugin that is broken or too new is named and skipped. One of `plugins`,
        which the caller asked for by hand, raises ConfigError instead.
        """
        registry = cls()
        for module in BUILT_INS:
            registry._try_add(
                module, "built in", functools.partial(importlib.import_module, module)
            )
        entries = importlib.metadata.entry_points(group="bee") if installed else ()
        for entry in sorted(entries, key=lambda entry: entry.name):
            registry._try_add(entry.name, entry.dist.version if entry.dist else "", entry.load)
        for plugin in plugins:
            registry._add(getattr(plugin, "__name__", type(plugin).__name__), "", plugin)
        return registry

    def _try_add(self, name: str, version: str, load: Callable[[], object]) -> None:
        try:
            self._add(name, version, load())
        except Exception as fault:  # A plugin may fail in any way; the others must still load.
            reason = f"{type(fault).__name__}: {fault}".splitlines()[0]
            self.plugins.append(Plugin(name, version, fault=reason))

    def _add(self, name: str, version: str, plugin: object) -> None:
        needed = getattr(plugin, "BEE_CONTRACT", 1)
        if not isinstance(needed, int) or needed < 1:
            raise ConfigError(
                f"The plugin {name} sets BEE_CONTRACT to {needed!r:.40}. Make it a whole number, "
                f"such as {hookspecs.CONTRACT_VERSION}."
            )
        if needed > hookspecs.CONTRACT_VERSION:
            raise ConfigError(
                f"The plugin {name} needs contract version {needed}, and this bee-core has "
                f"{hookspecs.CONTRACT_VERSION}. Upgrade bee-core."
            )
        offers = _call_hooks(name, plugin)
        clashes = {table: items.keys() & getattr(self, table) for table, items in offers.items()}
        clashes["flags"] = _flags(offers["options"]) & _flags(self.options)
        for table, keys in clashes.items():
            if keys:
                raise ConfigError(
                    f"The plugin {name} offers {min(keys)!r}, which is already among the {table}. "
                    "Uninstall one of the two."
                )
        for table, items in offers.items():
            getattr(self, table).update(items)
        offered = {table: tuple(items) for table, items in offers.items() if items}
        self.plugins.append(Plugin(name, version, offered, contract=needed))

    def skipped(self) -> list[str]:
        return [f"Skipped the plugin {p.name}. {p.fault}" for p in self.plugins if p.fault]

    def settings(self, **options: Any) -> Settings:
        return OptionTable(self.options.values(), way_out=self.way_out).resolve(options)

    def request_options(self) -> OptionTable:
        def way_out(name: str, known: Iterable[str]) -> str:
            if any(name in option.names for option in self.options.values()):
                return "It holds for the whole engine, so give it to Engine.load."
            return self.way_out(name, known)

        per_request = (option for option in self.options.values() if option.per_request)
        return OptionTable(per_request, RequestError, way_out)

    def find(self, table: Mapping[str, T], name: str, what: str) -> T:
        """`table[name]`, or an error that says what there is and what to install."""
        if name in table:
            return table[name]
        advice = [f"Choose from: {', '.join(table)}.", self.way_out(name, table), *self.skipped()]
        raise ConfigError(f"Unknown {what} {name!r}. {' '.join(filter(None, advice))}")

    def way_out(self, name: str, known: Iterable[str]) -> str:
        loaded = [plugin.name for plugin in self.plugins if not plugin.fault]
        return hints.way_out(name, known, [each.removeprefix("bee_") for each in loaded])

    def encoding(self, codec: str, head_dim: int, backend: str, values: bool = False) -> Encoding:
        """A cache type's format and kernels, or a refusal that names what would work."""
        page = self.find(self.codecs, codec, "cache type").format_for(head_dim, values=values)
        if page.nbytes % 16:  # Kernels rely on aligned pages.
            raise ConfigError(
                f"The cache type {codec} has pages of {page.nbytes} bytes at a head size of "
                f"{head_dim}. Its plugin must pad them to a multiple of 16."
            )
        if kernels := self.kernels.get((codec, backend)):
            return Encoding(codec, page, kernels.load(page))
        # A backend that is not registered is a test's own, such as the NumPy reference.
        if backend not in self.backends or REFERENCE_CODECS in self.backends[backend].features:
            return Encoding(codec, page)
        here = [name for name in self.codecs if (name, backend) in self.kernels]
        elsewhere = [name for name in self.backends if self.runs(codec, name)]
        raise ConfigError(
            f"The cache type {codec} has no kernels for the {backend} backend, which has "
            f"{', '.join(here)}. Use one of those, or --backend {' or '.join(elsewhere)}."
        )

    def runs(self, codec: str, backend: str) -> bool:
        has_kernels = (codec, backend) in self.kernels
        return has_kernels or REFERENCE_CODECS in self.backends[backend].features


def _call_hooks(name: str, plugin: object) -> dict[str, dict[Any, Any]]:
    # A manager for each plugin, so that a fault is pinned on its author and order cannot matter.
    manager = pluggy.PluginManager("bee")
    manager.add_hookspecs(hookspecs)
    manager.register(plugin, name)
    manager.check_pending()
    offers: dict[str, dict[Any, Any]] = {}
    for hook, (table, kind) in HOOKS.items():
        items = [item for result in getattr(manager.hook, hook)() for item in result]
        if not all(isinstance(item, kind) for item in items):
            raise ConfigError(f"{hook} of the plugin {name} must return a list of {kind.__name__}.")
        offers[table] = {_key(item): item for item in items}
    return offers


def _flags(options: Mapping[str, Option]) -> set[str]:
    return {flag for option in options.values() for flag in (*option.flags, *option.negations)}


def _key(item: Any) -> str | tuple[str, str]:
    return (item.codec, item.backend) if isinstance(item, CodecKernels) else str(item.name)
