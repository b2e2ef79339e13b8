"""A prompt cache on disk, and the files of llama-server's slot save and restore."""

from bee_core import hookimpl
from bee_core.contracts.options import Option, integer
from bee_core.contracts.prompt_store import PromptStore, PromptStoreContext, PromptStoreType

BEE_CONTRACT = 2


def _open(context: PromptStoreContext) -> PromptStore:
    from .store import DiskStore

    return DiskStore(context)


@hookimpl
def bee_options() -> list[Option]:
    summary = "MiB of prompts to keep on disk across restarts; 0 is off"
    return [Option(("--cache-disk",), integer(0, 2**40), 0, summary, group="cache")]


@hookimpl
def bee_prompt_stores() -> list[PromptStoreType]:
    return [PromptStoreType("disk", _open)]
