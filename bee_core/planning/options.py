"""The options that place a model and fit it to memory."""

import re

from ..contracts.options import Option, integer, switch
from ..hookspecs import hookimpl
from ..options import or_word


def _overrides(value: object) -> tuple[tuple[str, str], ...]:
    rules = [rule.strip().rpartition("=")[::2] for rule in str(value).split(",")]
    for pattern, place in rules:
        if not pattern or not re.fullmatch(r"CPU|GPU|CUDA0|Metal|MTL0", place):
            raise ValueError("expected PATTERN=CPU or PATTERN=GPU, such as ffn_.*_exps=CPU")
        try:
            re.compile(pattern)
        except re.error as fault:
            raise ValueError(f"expected a regular expression before the = ({fault})") from None
    return tuple(rules)


# fmt: off
OPTIONS = (
    Option(("--cpu-moe", "-cmoe"), switch, False, "run every layer's experts on the CPU",
           group="compute"),
    Option(("--n-cpu-moe", "-ncmoe"), integer(0), 0, "run the first N layers' experts on the CPU",
           group="compute"),
    Option(("--override-tensor", "-ot"), _overrides, (),
           "PATTERN=CPU or PATTERN=GPU: where to multiply by the matrices whose names match",
           group="compute", repeatable=True),
    Option(("--moe-cache-mib",), or_word(integer(0), "auto"), 0,
           "MiB of the card, or auto, for the host's most used experts. A seed's text then varies",
           group="compute"),
    Option(("--op-offload",), switch, True,
           "keep the cache of the layers that --gpu-layers leaves out on the card, if it fits, "
           "and prefill them there", group="compute", negations=("--no-op-offload",)),
    Option(("--fit-target", "-fitt"), integer(0), 1024,
           "MiB that an unstated context or placement leaves free", group="cache"),
)
# fmt: on


@hookimpl
def bee_options() -> tuple[Option, ...]:
    return OPTIONS
