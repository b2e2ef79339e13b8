"""What is particular to this backend's lowering, on a card and, more slowly, under the emulator."""

import attrs
import numpy as np
import pytest
from bee_backend_cuda import CUDA, cards, streaming
from bee_backend_cuda.device import CudaDevice
from bee_backend_cuda.gpu import Gpu

from bee_core.contracts import ops
from bee_core.contracts.ops import Linear, Mlp
from bee_core.contracts.weights import Weight
from bee_core.models.builder import GraphBuilder
from bee_core.testing.driver import Feed, drive
from bee_core.testing.random_weights import decoded, random_weight
from bee_core.testing.reference import REFERENCE
from bee_core.testing.tiny_models import tiny_model

ON_CARD = pytest.param("card", marks=pytest.mark.cuda)
EMULATED = pytest.param("emulated", marks=pytest.mark.slow)

SOFTMAX = """
DEVICE void apply(const float *const *inputs, float *out) {
    float sum = 0.0f;
    for (int i = threadIdx.x; i < WIDTH; i += blockDim.x) sum += expf(inputs[0][i]);
    sum = block_sum(sum);
    for (int i = threadIdx.x; i < WIDTH; i += blockDim.x)
        out[i] = expf(inputs[0][i]) / sum * inputs[1][INPUT_WIDTHS[1] - 1];
}
"""


@pytest.fixture
def backend(request):
    """With so few multiprocessors that small matrices fill them, as real ones fill a card."""
    if emulated := request.getfixturevalue(request.param):
        return emulated
    small = attrs.evolve(cards.choose(None), multiprocessors=4)
    return attrs.evolve(CUDA, open=lambda settings: CudaDevice(Gpu(small)))


def run_shared(driver, replies, prompts, **options):
    batch = driver.batch(*replies, *prompts, **options)
    for segment in batch.segments[len(replies) :]:
        segment.prompt = True
    return driver.runner.forward(batch).result.numpy()


@pytest.mark.parametrize(
    ("backend", "kinds"),
    [
        pytest.param("emulated", ("Q4_K", "Q6_K"), marks=pytest.mark.slow),
        *(
            pytest.param("card", kinds, marks=pytest.mark.cuda)
            for kinds in (("Q4_K", "Q6_K"), ("IQ3_XXS", "F16"), ("Q8_0", "PTQ1_0"))
        ),
    ],
    indirect=["backend"],
    ids=str,
)
def test_many_rows_get_the_bits_of_a_few(backend, kinds):
    rng, graph, (first, second) = np.random.default_rng(0), GraphBuilder(), kinds

    def linear(kind, outputs, inputs):
        bias = Weight.from_array("bias", rng.standard_normal(outputs, np.float32))
        return Linear(random_weight(kind, (outputs, inputs), rng), bias)

    x, outs = graph.input("x", 1280), (ops.Value(256), ops.Value(40))
    graph.add(
        ops.MatMul(x=x, linears=(linear(first, 256, 1280), linear(second, 40, 1280)), out=outs)
    )
    mlp = Mlp(linear(first, 256, 256), linear(first, 256, 256), linear(second, 40, 256))
    out = graph.emit(ops.FeedForward, 40, x=outs[0], mlp=mlp, residual=outs[1])
    rows = rng.standard_normal((70, 1280), np.float32)
    with drive(backend, graph.finish(out)) as driver:
        together = run_shared(driver, [], [Feed([0] * 70)], inputs={"x": rows})
        for start in (0, 62):
            few = driver.run(Feed([0] * 8), inputs={"x": rows[start : start + 8]}).result
            np.testing.assert_array_equal(together[start : start + 8], few)


@pytest.mark.parametrize("backend", [ON_CARD], indirect=True)
@pytest.mark.parametrize("architecture", ["qwen3", "qwen35moe"])
def test_a_prompt_that_shares_passes_does_not_depend_on_its_neighbours(backend, architecture):
    graph, tokens = tiny_model(architecture).graph, np.random.default_rng(0).integers(0, 256, 450)
    draft = Feed(tokens[:5], 2, [-1, 0, 0, 1, 2])
    with drive(REFERENCE, graph) as driver:
        wanted = driver.prefill(tokens)
    with drive(backend, graph, slots=4) as driver:
        alone = run_shared(driver, [], [Feed(tokens, 0)])
        driver.prefill(tokens[:300], slot=2)
        reply_alone, parts = driver.run(draft).result, []
        for start, stop in ((0, 1), (1, 200), (200, 447), (447, 450)):
            both = run_shared(driver, [draft], [Feed(tokens[:77], 3), Feed(tokens[start:stop], 1)])
            np.testing.assert_array_equal(both[:5], reply_alone)
            parts.append(both[82:])
    np.testing.assert_array_equal(np.concatenate(parts), alone)
    # The median, as a row may pick other experts than the reference does.
    assert np.median(np.abs(alone - wanted).max(axis=1)) < 0.02 * wanted.std()


@pytest.mark.parametrize("backend", [ON_CARD, EMULATED], indirect=True)
def test_a_plugins_own_op_runs_from_its_fragment(backend):
    def softmax(x, y):
        return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True) * y[:, -1:]

    rng, graph = np.random.default_rng(0), GraphBuilder()
    inputs = graph.input("x", 300), graph.input("y", 3)
    fields = {"name": "softmax", "reference": softmax, "kernels": {"cuda": SOFTMAX}}
    out = graph.emit(ops.Custom, 300, inputs=inputs, **fields)
    x, y = (rng.standard_normal((5, value.width), np.float32) for value in inputs)
    with drive(backend, graph.finish(out)) as driver:
        got = driver.run(Feed([0] * 5), inputs={"x": x, "y": y}).result
    np.testing.assert_allclose(got, softmax(x, y), rtol=1e-5)


@pytest.mark.parametrize("backend", [ON_CARD, EMULATED], indirect=True)
@pytest.mark.parametrize("growth", [1, 1e5])
def test_folded_norms_follow_a_stream_that_leaps_as_real_models_do(backend, growth):
    """In an early layer, one channel of a model's first token grows by up to about 1e5."""
    rng, graph = np.random.default_rng(0), GraphBuilder()
    gains = Weight.from_array("gains", rng.uniform(0.01, 2, 256).astype(np.float32))
    x, leap = graph.input("x", 256), np.zeros(256, np.float32)
    leap[7] = 0.02 * growth
    for bias in (Weight.from_array("leap", leap), None):
        up, down = (random_weight("F16", (256, 256), rng, deviation=d) for d in (0.06, 0.002))
        mlp = Mlp(None, Linear(up), Linear(down, bias))
        x = graph.emit(ops.FeedForward, 256, x=graph.norm(x, gains), mlp=mlp, residual=x)
    out = graph.finish(graph.linear(graph.norm(x, gains), Linear(up)))
    rows = 0.02 * rng.standard_normal((130, 256), np.float32)
    with drive(REFERENCE, out) as driver:
        wanted = driver.run(Feed([0] * 130), role="prefill", inputs={"x": rows}).result
    with drive(backend, out) as driver:
        launches = driver.runner.lowered["main", False]
        assert [launch.kernel for launch in launches] == ["row_ops"] + 5 * ["matmul"]
        together = run_shared(driver, [], [Feed([0] * 130)], inputs={"x": rows})
        few = driver.run(Feed([0] * 3), inputs={"x": rows[-3:]}).result
    np.testing.assert_array_equal(together[-3:], few)
    assert np.abs(together - wanted).max() < 0.005 * wanted.std()


@pytest.mark.parametrize("backend", [ON_CARD, EMULATED], indirect=True)
def test_prefill_streams_the_weights_of_the_hosts_stages(backend, monkeypatch):
    """Experts that are interleaved in the file and padded on the card, in two stages."""
    monkeypatch.setattr(streaming, "PIECE_BYTES", 5000)
    rng, whole, placed = np.random.default_rng(0), GraphBuilder(), GraphBuilder()
    x = whole.input("x", 256)
    placed.add(ops.Input(name="x", out=x))
    for name, kind, hidden in (("first", "Q8_0", 64), ("second", "F16", 40)):
        fused = random_weight(kind, (3, 2 * hidden, 256), rng)
        gate, up = (Linear(fused.slice_expert_rows(at, at + hidden)) for at in (0, hidden))
        mlp = Mlp(gate, up, Linear(random_weight(kind, (3, 256, hidden), rng)))
        router, out = random_weight("F16", (3, 256), rng), ops.Value(256)
        stage = ops.Experts(x=x, router=router, experts=mlp, top_k=3, out=out)
        whole.add(stage)
        placed.add(ops.Offload(name=name, inputs=(x,), out=(out,), ops=[stage]))
        x = out
    rows, results = 30 * rng.standard_normal((5, 256), np.float32), []
    for graph in (whole, placed):
        with drive(backend, graph.finish(x)) as driver:
            results.append(driver.run(Feed([0] * 5), role="prefill", inputs={"x": rows}).result)
            resident = driver.runner.resources.weights.nbytes
    assert results[0].std() > 0.01 and resident == 0
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("backend", [ON_CARD], indirect=True)
def test_pages_and_a_snapshot_carry_a_sequence_to_another_runner(backend):
    graph, tokens = tiny_model("qwen35").graph, np.random.default_rng(0).integers(0, 256, 405)
    with drive(backend, graph, keys="q8_0") as first, drive(backend, graph, keys="q8_0") as second:
        first.prefill(tokens[:400])
        checkpoint = first.save()
        for page in checkpoint.sequence.pages:
            second.runner.write_page(page, first.runner.read_page(page))
        second.restore(checkpoint)
        np.testing.assert_array_equal(second.decode(tokens[400:]), first.decode(tokens[400:]))


@pytest.mark.parametrize("backend", [ON_CARD, EMULATED], indirect=True)
@pytest.mark.parametrize("kind", ["PQ2_0", "PTQ1_0"])
def test_ternary_weights_are_exact_with_usual_and_with_large_scales(backend, kind):
    rng, graph = np.random.default_rng(0), GraphBuilder()
    weights = [random_weight(kind, (32, 256), rng, deviation=size) for size in (0.02, 50)]
    x = graph.input("x", 256)
    out = graph.concatenate(*(graph.linear(x, Linear(weight)) for weight in weights))
    columns = rng.permutation(256)[:16]
    with drive(backend, graph.finish(out)) as driver:
        got = driver.run(Feed([0] * 16), inputs={"x": np.eye(256)[columns]}).result
    np.testing.assert_array_equal(got.T, np.vstack([decoded(w) for w in weights])[:, columns])


@pytest.mark.parametrize("backend", [ON_CARD, EMULATED], indirect=True)
def test_drafts_are_fed_back_through_a_table_whose_rows_change(backend):
    rng, graph = np.random.default_rng(0), GraphBuilder()
    table, other = (random_weight("Q5_K", (70, 256), rng) for _ in range(2))
    x, out = graph.input("x", 256), (ops.Value(256), ops.Value(256))
    given, logits = (graph.embed(other, placeholder=0), x), graph.linear(x, Linear(table))
    graph.add(ops.FeedBack(logits=logits, table=table, state=x, given=given, out=out))
    with drive(backend, graph.finish(graph.concatenate(*out))) as driver:
        for changed in (range(0), range(40, 42), range(69, 70)):
            if changed:
                table.bytes()[changed] = other.bytes()[changed]
                driver.runner.reload(table, changed)
            rows = 50 * decoded(table)[[41, 69, 3, 5]]  # Each is likest itself.
            got = driver.run(Feed([7, -1, -1, 9]), inputs={"x": rows}).result
            embeddings = [decoded(other)[7], *decoded(table)[[41, 69]], decoded(other)[9]]
            np.testing.assert_allclose(got[:, :256], embeddings, atol=2e-4)
            np.testing.assert_array_equal(got[:, 256:], rows[[0, 0, 1, 3]])
