"""Turn `owner/repo[:quant]` into a local model, downloading and converting it the first time.

The answer is remembered in Bee's cache, so later starts neither touch the network nor import
the hub's client.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from ..contracts.errors import BeeError, ConfigError, ModelError
from ..files import cache_folder, replacing
from ..logs import get_logger
from .gguf_file import open_gguf, part_names
from .hub_choice import DRAFTER_KINDS, choose_companion, choose_drafter, choose_model, weight_files
from .model_files import read_json
from .safetensors_file import INDEX_NAME, open_safetensors, shard_names

if TYPE_CHECKING:
    from ..plugins.registry import Registry
    from .hub_client import Repository

log = get_logger("loading")

_WORD = r"\w[\w.-]{0,95}"
_SPEC = re.compile(
    rf"(?:(?:https://)?(?:huggingface|hf)\.co/)?({_WORD}/{_WORD})/?(?::({_WORD}))?", re.ASCII
)
# What a browser shows for a repository's files, or for one of them.
_PAGE = re.compile(
    r"((?:https://)?(?:huggingface|hf)\.co/[^/]+/[^/]+)"
    r"/(?:tree/main/?|(?:blob|resolve)/main/([^?]+)(?:\?download=true)?)"
)
_TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "generation_config.json",
    "chat_template.jinja", "chat_template.json", "modules.json", "1_Pooling/config.json",
)  # fmt: skip
_FORGOTTEN = (OSError, ValueError, ModelError)  # Never fetched, or deleted since.
_scratch: ContextVar[Path | None] = ContextVar("scratch", default=None)


@contextlib.contextmanager
def headers_only() -> Iterator[None]:
    """Within the block, a model that is not on disk comes as its headers and zeros."""
    with tempfile.TemporaryDirectory(prefix="bee-") as folder:
        token = _scratch.set(Path(folder))
        try:
            yield
        finally:
            _scratch.reset(token)


def fetch_model(spec: str, file: str | None = None, registry: Registry | None = None) -> Path:
    """The repository's GGUF of that quant (or `file`), or else its safetensors converted."""
    name, quant = _parse(spec)
    file = _linked_file(spec) if file is None else file

    def fetch(repository: Repository) -> Path:
        if file is not None:
            return _download_gguf(repository, file)
        chosen = choose_model(repository, quant)
        if chosen:
            return _download_gguf(repository, chosen)
        return _converted(repository, quant, registry)

    return _remembered(name, f"file-{file}" if file is not None else f"model-{quant}", fetch)


def fetch_drafter(
    spec: str, registry: Registry | None = None, strategies: Sequence[str] = ()
) -> Path:
    """As `fetch_model`, except that a drafter's safetensors stay as they are, in a folder.

    Of several drafters, one that is named for any of the `strategies` is taken.
    """
    if _linked_file(spec):
        return fetch_model(spec)
    name, quant = _parse(spec)
    kind = next((kind for kind in strategies if kind in DRAFTER_KINDS), DRAFTER_KINDS[0])
    request = "drafter" if kind == DRAFTER_KINDS[0] else f"drafter-{kind}"

    def fetch(repository: Repository) -> Path:
        if chosen := choose_drafter(repository, quant, kind):
            return _download_gguf(repository, chosen)
        config = read_json(repository.download(["config.json"])[0])
        if _is_language_model(config):
            return _converted(repository, quant, registry)
        return _download_weights(repository)

    return _remembered(name, f"{request}-{quant}", fetch)


def fetch_companion_drafter(spec: str, strategies: Sequence[str]) -> Path | None:
    """The drafter beside the repository's model, for the first of the `strategies` with one."""

    def fetch(kind: str, repository: Repository, folder: Path) -> Path | None:
        chosen = choose_companion(repository, kind)
        return _download_gguf(repository, chosen) if chosen else None

    kinds = (kind for kind in strategies if kind in DRAFTER_KINDS)
    found = (fetch_companion(spec, kind, functools.partial(fetch, kind)) for kind in kinds)
    return next(filter(None, found), None)


def fetch_checkpoint(spec: str) -> Path:
    """The folder of a repository's config, tokenizer and safetensors, ready to convert."""
    name, quant = _parse(spec)
    if quant:
        raise ConfigError(f"A checkpoint has no quant. Pass {name}, and choose with --type.")
    return download_checkpoint(_open(name))


def fetch_companion(
    spec: str, role: str, fetch: Callable[[Repository, Path], Path | None]
) -> Path | None:
    """A GGUF that goes with the repository's model, or None if it has none. For plugins.

    `fetch` gets the repository and a folder for what it converts. Its answer is remembered.
    """
    name, _ = _parse(spec)
    note = _note(name, f"companion-{role}")
    with contextlib.suppress(*_FORGOTTEN):
        return _recall(note) if note.stat().st_size else None
    repository = _open(name)
    path = fetch(repository, _output_folder(name))
    path = path and _checked(path.absolute())
    _remember(repository, note, path)
    return path


def download_checkpoint(repository: Repository, registry: Registry | None = None) -> Path:
    """The folder of its config, tokenizer and safetensors."""
    from .convert import open_conversion

    if not weight_files(repository):
        raise ModelError(f"{repository.name} holds no safetensors. To run its GGUF, use -hf.")
    # Refuse an unknown architecture before gigabytes have been fetched.
    open_conversion(repository.download(["config.json"])[0].parent, registry)
    repository.download([name for name in _TOKENIZER_FILES if name in repository.files])
    return _download_weights(repository)


def _linked_file(spec: str) -> str | None:
    page = _PAGE.fullmatch(spec.strip())
    return unquote(page[2]) if page and page[2] else None


def _parse(spec: str) -> tuple[str, str]:
    page = _PAGE.fullmatch(spec.strip())
    match = _SPEC.fullmatch(page[1] if page else spec.strip())
    if match is None or ".." in match[1] or "--" in match[1]:
        raise ConfigError(
            f"{spec!r:.100} is not a Hugging Face repository. "
            "Write it as OWNER/NAME or OWNER/NAME:QUANT, or pass a local file with -m."
        )
    quant = (match[2] or "").upper()
    return match[1], "" if quant == "LATEST" else quant


def _open(name: str) -> Repository:
    from .hub_client import Repository
    from .hub_headers import HollowRepository

    return (
        HollowRepository(name, _output_folder(name) / "hub") if _scratch.get() else Repository(name)
    )


def _folder(name: str, root: Path | None = None) -> Path:
    return (root or cache_folder()).absolute() / "models" / name.replace("/", "--")


def _output_folder(name: str) -> Path:
    return _folder(name, _scratch.get())


def _remembered(name: str, request: str, fetch: Callable[[Repository], Path]) -> Path:
    note = _note(name, request)
    with contextlib.suppress(*_FORGOTTEN):
        return _recall(note)
    repository = _open(name)
    path = _checked(fetch(repository).absolute())
    _remember(repository, note, path)
    return path


def _note(name: str, request: str) -> Path:
    return _folder(name) / f"{quote(request.rstrip('-'), safe='', errors='replace')}.path"


def _recall(note: Path) -> Path:
    return _checked(Path(os.fsdecode(note.read_bytes())))


def _remember(repository: Repository, note: Path, path: Path | None) -> None:
    # Offline, the choice was among the files on disk, and the hub may have a better.
    if repository.offline or _scratch.get():
        return
    try:
        with replacing(note) as partial:
            partial.write_bytes(os.fsencode(path or ""))
    except BeeError as error:
        log.warning(f"{error} The next start will ask Hugging Face again.")


def _checked(path: Path) -> Path:
    """`path`, if all of the model is there."""
    if path.is_dir():
        read_json(path / "config.json")
        open_safetensors(path)
    else:
        open_gguf(path)
    return path


def _is_language_model(config: dict[str, object]) -> bool:
    """Drafters borrow their target's model_type, but name a class of their own, or its layers."""
    classes = str(config.get("architectures", "ForCausalLM"))
    taps = re.search(r"target_layer|hidden_state_layer", str(config))
    return not taps and re.search(r"ForCausalLM\b", classes) is not None


def _download_gguf(repository: Repository, name: str) -> Path:
    if not name.lower().endswith(".gguf"):
        raise ConfigError(f"--hf-file needs the name of a .gguf file, not {name!r:.100}.")
    return repository.download(part_names(name))[0]


def _download_weights(repository: Repository) -> Path:
    [path] = repository.download(weight_files(repository))
    if path.name == INDEX_NAME:
        repository.download(shard_names(path))
    return path.parent


def _converted(repository: Repository, quant: str, registry: Registry | None) -> Path:
    from .convert import convert

    quant, title = quant or "Q8_0", repository.name.partition("/")[2]
    output = _output_folder(repository.name) / f"{title}-{quant}.gguf"
    try:
        return _checked(output)
    except ModelError:
        folder = download_checkpoint(repository, registry)
        convert(folder, output, quant, name=title, registry=registry, hollow=bool(_scratch.get()))
    return output
