"""Whether a drafter was made for a target. With another it would run, and guess badly."""

from bee_core import ConfigError
from bee_core.contracts.model import Model
from bee_core.contracts.weights import ModelFile
from bee_core.drafting import check_vocabulary
from bee_core.logs import get_logger

from .dialects import default_taps

log = get_logger("dflash")

# A drafter's layers are Qwen3's, and some keep its RoPE base and context whatever their target.
_QWEN3_POSITIONS = [1e6, 40960]


def check_target(file: ModelFile, target: Model, width: int, taps: tuple[int, ...]) -> None:
    """Refuse what is surely a mismatch, and warn of what probably is."""
    layers, name = len(target.layer_outputs), target.file.path.name

    def mismatch(needs: str, has: object) -> ConfigError:
        return ConfigError(
            f"The drafter {file.path} is for another target: it needs {needs}, and {name} has "
            f"{has}. Use the drafter that was trained for {name}."
        )

    if width != target.width:
        raise mismatch(f"a hidden size of {width}", target.width)
    if (needed := file.count("target_block_count", layers)) != layers:
        raise mismatch(f"{needed} layers", layers)
    if taps[-1] >= layers:
        raise mismatch(f"at least {taps[-1] + 1} layers", layers)
    if (needed := file.count("vocab_size", target.vocabulary_size)) != target.vocabulary_size:
        raise mismatch(f"a vocabulary of {needed} tokens", target.vocabulary_size)
    ours, theirs = (str(f.metadata.get("tokenizer.ggml.pre", "")) for f in (file, target.file))
    if ours != theirs and not {ours, theirs} & {"", "default"}:
        raise mismatch(f"the tokenizer {ours!r:.40}", f"{theirs!r:.40}")
    if "tokenizer.ggml.tokens" in file.metadata:
        check_vocabulary(file, target.file)
    if doubt := _doubt(file, target, taps):
        log.warning(f"The drafter {file.path} seems made for another target than {name}: {doubt}.")


def _doubt(file: ModelFile, target: Model, taps: tuple[int, ...]) -> str:
    """No format names the target, but published drafters take after theirs."""
    layers, hinted = len(target.layer_outputs), taps[-1] + 3
    evenly_spaced = len(taps) > 3 and list(taps) == default_taps(len(taps), hinted)
    if evenly_spaced and hinted != layers and "dflash.target_block_count" not in file.metadata:
        return f"its taps are spaced for {hinted} layers, not {layers}"
    ours, theirs = (
        [each.number(key, 0) for key in ("rope.freq_base", "context_length")]
        for each in (file, target.file)
    )
    if ours != _QWEN3_POSITIONS and ours[0] != theirs[0] and ours[1] != theirs[1]:
        return f"its RoPE base is {ours[0]:g}, not {theirs[0]:g}, and its context differs too"
    return ""
