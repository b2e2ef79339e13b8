import numpy as np
import pytest

TEXT = " ".join(map(str, np.random.default_rng(0).integers(0, 10**6, 150)))


@pytest.fixture
def evaluate(bee, tiny, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    common = ("-m", tiny(), "-f", tmp_path / "text.txt", "-c", 400, "-t", 1, "--backend", "cpu")
    return lambda *words: bee("eval", *common, *words)


def log_probabilities(engine, chunk):
    logits = engine.logits(chunk).astype(np.float64)[200:-1]
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def test_figures_equal_those_worked_out_from_logits(evaluate, load):
    exact, rounded = load(ctx_size=400), load(ctx_size=400, cache_type_k="q4_0")
    tokens = exact.tokenize(TEXT)
    chunks = [tokens[:400], tokens[400:800]]
    p, q = (np.concatenate([log_probabilities(e, c) for c in chunks]) for e in (exact, rounded))
    kld = (np.exp(p) * (p - q)).sum(axis=1)
    following = [token for chunk in chunks for token in chunk[201:]]
    expected = {
        "mean_kld": kld.mean(),
        "median_kld": np.median(kld),
        "p999_kld": np.quantile(kld, 0.999),
        "top1": (p.argmax(axis=1) == q.argmax(axis=1)).mean(),
        "perplexity": np.exp(-q[np.arange(len(q)), following].mean()),
        "cache_bytes": rounded.plan.kv_cache.total,
    }
    found = evaluate("-ctk", "q4_0", "--json").json()
    assert found["mean_kld"] > 1e-4
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=2e-3)


def test_lists_pair_up_in_order_and_a_single_type_goes_with_all(evaluate):
    def pairs(rows):
        return [(row["cache_type_k"], row["cache_type_v"]) for row in rows]

    rows = evaluate("-ctk", "f16,q8_0,q4_0", "-ctv", "f32,q8_0,q4_1", "--json").json()
    assert pairs(rows) == [("f16", "f32"), ("q8_0", "q8_0"), ("q4_0", "q4_1")]
    assert rows[0]["mean_kld"] < 1e-6 < rows[1]["mean_kld"] < rows[2]["mean_kld"]
    rows = evaluate("-ctk", "q8_0", "-ctv", "bf16,f16", "--chunks", 1, "--json").json()
    assert pairs(rows) == [("q8_0", "bf16"), ("q8_0", "f16")]


def test_a_table_and_a_plot(evaluate, tmp_path):
    pytest.importorskip("matplotlib")
    run = evaluate("-ctk", "q5_0,iq4_nl", "--chunks", 1, "--plot", tmp_path / "plot.png")
    assert [line.split()[1] for line in run.out.splitlines()[2:]] == ["f16", "q5_0", "iq4_nl"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_it_warns_when_nothing_would_be_measured_or_text_runs_out(evaluate):
    run = evaluate("-ctk", "q4_0", "-c", 200, "--chunks", 50, "--json")
    assert run.json()["mean_kld"] < 1e-5
    assert "exact window" in run.err
    assert "of the 50 chunks" in run.err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("-ctk", "q8_0,q9_9"), "q9_9"),
        (("-ctk", "q8_0,q4_0", "-ctv", "f16,f16,f16"), "pair up"),
        (("-c", 4000), "fewer than one chunk"),
        (("-c", 2), "score nothing"),
        (("--chunks", 0), "score nothing"),
        (("-f", "absent.txt"), "absent.txt"),
        (("--plot", "absent/plot.png"), "writable folder"),
        (("--plot", "plot.txt"), ".png"),
    ],
)
def test_bad_input_is_refused_before_anything_is_scored(evaluate, words, cause):
    run = evaluate(*words)
    assert (run.status, run.out) == (2, "")
    assert "Scoring" not in run.err
    assert cause in run.err.splitlines()[-1]


def test_a_type_that_ruins_the_model_is_called_unfit(evaluate):
    pytest.importorskip("bee_kvquant_turbo")
    run = evaluate("-ctk", "q8_0,turbo2", "-ctv", "q8_0,turbo2", "--kv-tail-tokens", 0, "--json")
    assert [row["top1"] < 0.7 for row in run.json()] == [False, True]
    [warning] = [line for line in run.err.splitlines() if "unfit" in line]
    assert warning.startswith("warning: -ctk turbo2 -ctv turbo2")
