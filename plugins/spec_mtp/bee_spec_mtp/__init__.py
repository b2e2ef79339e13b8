"""Multi-token prediction: a small block, trained with the model, drafts from its last state."""

from bee_core import hookimpl
from bee_core.contracts.backend import TAPS
from bee_core.contracts.options import Option, integer
from bee_core.contracts.strategy import StrategyContext, StrategyPlan, StrategyType
from bee_core.contracts.weights import ModelFile

BEE_CONTRACT = 2

ASSISTANT = "gemma4-assistant"
QWEN = ("qwen35", "qwen35moe")


def has_block(file: ModelFile) -> bool:
    """Some files announce a block that their converter left out, so the tensors decide."""
    return file.architecture in QWEN and any(".nextn.eh_proj." in name for name in file.weights)


def _plan(context: StrategyContext) -> StrategyPlan:
    from .strategy import plan

    return plan(context)


def has_companion(context: StrategyContext) -> bool:
    """A whole Qwen model given as the drafter is an ordinary draft model, block or no block."""
    file = context.draft_file
    if file is None:
        return False
    whole = "blk.0.attn_norm.weight" in file.weights
    return file.architecture == ASSISTANT or (has_block(file) and not whole)


@hookimpl
def bee_options() -> list[Option]:
    remembered = "latest tokens that an MTP drafter sees"
    short_list = "MTP drafts come from the first N tokens and the conversation's; 0 is all tokens"
    return [
        Option(("--spec-mtp-ctx",), integer(1, 2**20), 4096, remembered, group="speculation"),
        Option(("--spec-mtp-short-list",), integer(0), 40960, short_list, group="speculation"),
    ]


@hookimpl
def bee_strategies() -> list[StrategyType]:
    mtp = StrategyType(
        "mtp",
        "Qwen's MTP block, in the model's file or given with -md; or Gemma 4's assistant",
        _plan,
        implied=has_companion,
        automatic=lambda target: has_block(target.file),
        aliases=("draft-mtp",),
        features=frozenset({TAPS}),
    )
    return [mtp]
