"""The suite on the CPU backend, with the best kernels that this machine runs."""

from bee_core.plugins.registry import Registry
from bee_core.testing.conformance import as_test, backend_checks, golden_checks

# A plugin's own tests check its codecs.
PLUGIN_CODECS = Registry.discover().codecs.keys() - Registry.discover(installed=False).codecs.keys()

test_conformance = as_test(
    [c for c in backend_checks("cpu", threads=1) if c.name.split("/")[1] not in PLUGIN_CODECS],
    may_skip=("ops/offload", "weights/Q1_0", "weights/Q2_0", "weights/F8_E4M3"),
)


def test_golden_logits_and_blocks(shared):
    outcomes = [check.outcome() for check in golden_checks("cpu", shared / "fixtures", threads=1)]
    assert len(outcomes) > 30
    assert [each for each in outcomes if each.status != "passed"] == []
