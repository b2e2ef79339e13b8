"""The suites are only worth what they catch: plant a fault, and the named check must fail."""

from types import SimpleNamespace

import attrs
import numpy as np
import pytest

from bee_core import hookimpl
from bee_core.contracts import ops
from bee_core.contracts.codec import Codec, CodecKernels
from bee_core.contracts.program import PagedCache, RecentCache
from bee_core.contracts.weights import Weight
from bee_core.host_rows import HostRows
from bee_core.testing.conformance import backend_checks, codec_checks, select
from bee_core.testing.driver import installed
from bee_core.testing.reference import REFERENCE, ReferenceRunner


def faulty(change_program=lambda program: program, runner=ReferenceRunner):
    def open_device(settings):
        values = REFERENCE.open(settings)._values
        return SimpleNamespace(
            load=lambda program: runner(change_program(program), values), close=lambda: None
        )

    return attrs.evolve(REFERENCE, open=open_device)


def with_ops(kind, change):
    def change_graph(graph):
        changed = (
            attrs.evolve(op, **change(op)) if isinstance(op, kind) else op for op in graph.ops
        )
        return attrs.evolve(graph, ops=tuple(changed))

    return faulty(
        lambda program: attrs.evolve(
            program, graphs={name: change_graph(graph) for name, graph in program.graphs.items()}
        )
    )


def with_cache(kind, change):
    def change_program(program):
        cache = program.cache
        changes = change(cache) if isinstance(cache, kind) else {}
        return attrs.evolve(program, cache=attrs.evolve(cache, **changes))

    return faulty(change_program)


def with_rope(**changes):
    return with_ops(ops.StoreKeys, lambda op: {"rope": attrs.evolve(op.rope, **changes)})


def losing(where):
    def change(op):
        values = op.linears[0].weight.floats().copy()
        values[where] = 0
        return {"linears": (ops.Linear(Weight.from_array("damaged", values)),)}

    return with_ops(ops.MatMul, change)


class SwayedByTheBatch(ReferenceRunner):
    def forward(self, batch):
        output = super().forward(batch)
        if output.result and len(batch.tokens) > 64:
            output.result.values[:, 0] = np.nextafter(output.result.values[:, 0], np.inf)
        return output


class CommitsTheFirstRows(ReferenceRunner):
    def commit(self, paths):
        for slot, path in paths.items():
            self._slots[slot] = self._drafts[slot].after(range(len(path)))


class KeepsRejectedState(ReferenceRunner):
    def forward(self, batch):
        output = super().forward(batch)
        for slot, draft in self._drafts.items():
            self._slots[slot] = attrs.evolve(draft.before, recurrent=draft.after([0]).recurrent)
        return output


class SavesOnlyTheWindow(ReferenceRunner):
    def save(self, slot, length):
        return attrs.evolve(super().save(slot, length), recurrent={})


class NeverClearsASlot(ReferenceRunner):
    def _state(self, slot, length):
        state = super()._state(slot, length)
        return attrs.evolve(state, recurrent=self._slots.get(slot, state).recurrent)


class TiesGoUp(ReferenceRunner):
    class Rows(HostRows):
        def top(self, k, log_total=False):
            top = HostRows(self.values[:, ::-1]).top(k, log_total)
            return top._replace(ids=self.values.shape[1] - 1 - top.ids)

    def _lend(self, values):
        return None if values is None else self.Rows(values)


BACKEND_FAULTS = [
    ("weights/Q4_K", losing(np.s_[-1])),
    ("weights/Q8_0", losing(np.s_[:, -1])),
    ("weights/F16", faulty(runner=SwayedByTheBatch)),
    ("ops/rms-norm", with_ops(ops.Norm, lambda op: {"epsilon": 1e-5})),
    ("ops/rows", faulty(runner=TiesGoUp)),
    ("experts/Q4_K", with_ops(ops.Experts, lambda op: {"top_k": op.top_k + 1})),
    ("experts/IQ3_XXS", with_ops(ops.Experts, lambda op: {"shared_gate": None})),
    ("attention/sliding-into", with_ops(ops.Attention, lambda op: {"window": op.window - 1})),
    ("attention/head-norms", with_ops(ops.StoreKeys, lambda op: {"epsilon": 1e-6})),
    ("attention/2-heads", faulty(runner=CommitsTheFirstRows)),
    ("rope/yarn", with_rope(magnitude=1.0)),
    ("rope/axes", with_rope(axes=np.zeros(32, np.uint8))),
    ("pages/reference-codec-tail-6", with_cache(PagedCache, lambda cache: {"tail": 7})),
    ("recent/causal", with_cache(RecentCache, lambda cache: {"tokens": cache.tokens - 1})),
    ("recent/bidirectional", with_ops(ops.Attention, lambda op: {"causal": True})),
    ("delta-rule/odd", faulty(runner=KeepsRejectedState)),
    ("delta-rule/odd", faulty(runner=SavesOnlyTheWindow)),
    ("delta-rule/odd", faulty(runner=NeverClearsASlot)),
    ("invariance/chains-llama", faulty(runner=SwayedByTheBatch)),
    ("invariance/trees-llama", faulty(runner=CommitsTheFirstRows)),
]


def assert_caught(name, sound, damaged):
    (control,), (planted,) = select(sound, name), select(damaged, name)
    control.run()
    with pytest.raises(AssertionError) as caught:
        planted.run()
    assert caught.type is AssertionError  # A judgement, not a crash or a broken contract.


@pytest.mark.parametrize(("name", "backend"), BACKEND_FAULTS, ids=[n for n, _ in BACKEND_FAULTS])
def test_a_backend_fault_is_caught(name, backend):
    assert_caught(name, backend_checks(REFERENCE), backend_checks(backend))


@attrs.frozen
class Damaged:
    """A sound format, with a change to what goes in or to what comes out."""

    sound: object
    before: object = lambda values, skip: (values, skip)
    after: object = lambda values: values

    def __getattr__(self, name):
        return getattr(self.sound, name)

    def encode(self, values, skip):
        return self.sound.encode(*self.before(values, skip))

    def decode(self, page):
        return self.after(self.sound.decode(page)).astype(np.float32)


def noise(values):
    return np.random.default_rng(0).standard_normal(values.shape)


def one_scale_for_the_page(values, skip):
    step = np.abs(values[skip:]).max() / 127 or 1
    return np.round(values / step) * step, skip


Q4 = installed().codecs["q4_0"]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("round-trip", {"after": np.zeros_like}),
        ("round-trip", {"after": noise}),
        ("round-trip", {"after": lambda values: np.roll(values, 1, axis=0)}),
        ("round-trip", {"after": lambda values: values + np.nan}),
        ("skip", {"before": lambda values, skip: (values, 0)}),
        ("extreme-values", {"before": one_scale_for_the_page}),
    ],
)
def test_a_format_fault_is_caught(name, damage):
    codec = attrs.evolve(Q4, format=lambda size: Damaged(Q4.format(size), **damage))
    assert_caught(name, codec_checks(Q4, backends=()), codec_checks(codec, backends=()))


def test_a_head_size_must_be_refused_with_a_config_error():
    codec = Codec("q4_0", "", lambda size: Q4.format({64: 64, 128: 128, 256: 256}[size]))
    (check,) = select(codec_checks(codec, backends=()), "head-sizes")
    outcome = check.outcome()
    assert (outcome.status, outcome.detail) == ("failed", "KeyError: 8")


def with_kernel(side, **damage):
    def damaged(owner):
        encoding = getattr(owner, side)
        return {side: attrs.evolve(encoding, format=Damaged(encoding.format, **damage))}

    def change(cache):
        groups = tuple(attrs.evolve(group, **damaged(group)) for group in cache.groups)
        return {**damaged(cache), "groups": groups}

    return with_cache(PagedCache, change)


def lose_last_token(values):
    return np.vstack([values[:-1], values[:1]])


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("keys-alone", with_kernel("keys", after=np.zeros_like)),
        ("attention-64", with_kernel("keys", after=lambda values: values + noise(values) / 10)),
        ("values-alone", with_kernel("values", after=lambda values: values[:, ::-1])),
        ("values-64", with_kernel("values", after=lambda values: values * 0.93)),
        ("values-256", with_kernel("values", after=lose_last_token)),
        ("wild-tokens", with_kernel("values", before=one_scale_for_the_page)),
        ("window-rule", with_cache(PagedCache, lambda cache: {"tail": cache.tail + 1})),
    ],
)
def test_a_kernel_fault_is_caught(name, backend):
    sound, damaged = (codec_checks("q4_0", backends=[each]) for each in (REFERENCE, backend))
    assert_caught(name, sound, damaged)


def test_a_backend_is_checked_with_the_kernels_that_a_third_package_gives_it():
    class Plugin:
        @hookimpl
        def bee_codec_kernels(self):
            return [CodecKernels("q8_0", REFERENCE.name, load=lambda page_format: None)]

    assert not select(backend_checks(REFERENCE), "/q8_0/")
    assert select(backend_checks(REFERENCE, plugins=[Plugin()]), "/q8_0/")


def test_what_a_backend_does_not_declare_is_skipped_by_name():
    modest = attrs.evolve(REFERENCE, ops=REFERENCE.ops - {"DeltaRule"})
    outcomes = [check.outcome() for check in select(backend_checks(modest), "delta-rule/")]
    assert {(each.status, each.detail) for each in outcomes} == {
        ("skipped", "reference lacks DeltaRule")
    }
