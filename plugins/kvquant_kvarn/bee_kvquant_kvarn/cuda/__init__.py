"""KVarN on CUDA: source that the backend splices into its attention and sealing."""

from importlib.resources import files

from bee_core.contracts.codec import PageFormat

from ..format import DEVIATIONS, LOG_SCALES, MOST_EXCESS, OUTLIER, KvarnFormat

ROUNDS = 4  # A page is sealed within a decoding step, and later rounds change little.


def fragment(page: PageFormat) -> str:
    assert isinstance(page, KvarnFormat)
    given = [
        f"constexpr int BITS = {page.bits}, ROUNDS = {ROUNDS};",
        f"constexpr bool OF_KEYS = {int(page.side == 'keys')};",
        f"constexpr float LEAST_DEVIATION = {DEVIATIONS[0]}, MOST_DEVIATION = {DEVIATIONS[1]};",
        f"constexpr float LEAST_LOG = {LOG_SCALES[0]}, MOST_LOG = {LOG_SCALES[1]};",
        f"constexpr float OUTLIER = {OUTLIER}, MOST_EXCESS = {MOST_EXCESS};",
    ]
    sources = [(files(__name__) / name).read_text() for name in ("balance.cuh", "kvarn.cuh")]
    return "\n".join(given + sources)
