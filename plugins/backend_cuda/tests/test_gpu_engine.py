"""The engine on a card: speculation, and models shared with the CPU."""

import numpy as np
import pytest

from bee_core import Engine
from bee_core.testing.driver import installed
from bee_core.testing.tiny_models import write_tiny_model

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("card")]


def need(*strategies):
    if missing := set(strategies) - set(installed().strategies):
        pytest.skip(f"needs the plugin for {missing}")


def reply(path, prompt, load, **sampling):
    with Engine.load(path, backend="cuda", ctx_size=1024, **load) as engine:
        return engine.generate(prompt, **sampling)


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35moe"])
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_draft_model_and_its_trees_leave_the_text_alone(tmp_path, architecture, temperature):
    need("ddtree")
    path = write_tiny_model(tmp_path / "model.gguf", architecture, weight_type="Q8_0")
    drafter = write_tiny_model(tmp_path / "drafter.gguf", architecture, weight_type="Q4_0")
    prompt, cache = list(range(40, 240)), {"cache_type_k": "q4_0", "cache_type_v": "q8_0"}
    sampling = {"max_tokens": 220, "temperature": temperature, "seed": 1}
    plain = reply(path, prompt, cache, **sampling)
    for model, strategies in ((path, "draft"), (drafter, "draft,ddtree")):
        load = {"spec_draft_model": str(model), "spec_type": strategies, "spec_dm_adaptive": False}
        drafted = reply(path, prompt, cache | load, **sampling)
        assert drafted.tokens == plain.tokens
        assert drafted.timings["draft_n"] > 0


@pytest.mark.parametrize("family", ["qwen3", "qwen35"])
@pytest.mark.parametrize(
    "options",
    [{}, {"spec_type": "dflash,ddtree"}, {"spec_draft_ngl": 0}, {"gpu_layers": 1}],
    ids=str,
)
def test_dflash_gives_the_golden_text(shared, family, options):
    need("dflash", "ddtree")
    folder = shared / "fixtures" / f"dflash-{family}"
    golden = np.load(folder / "expected.npz")["tokens"].tolist()
    load = {"spec_draft_model": str(folder / "upstream.gguf"), "spec_dm_adaptive": False} | options
    result = reply(
        folder.parent / f"{family}.gguf", golden[:-40], load, max_tokens=40, temperature=0
    )
    assert list(result.tokens) == golden[-40:]
    assert result.timings["verify_steps"] < 30


@pytest.mark.parametrize("options", [{}, {"gpu_layers": 1}], ids=str)
def test_auto_picks_the_card_and_agrees_with_the_cpu(tmp_path, options):
    path, tokens = write_tiny_model(tmp_path / "model.gguf", "qwen35"), list(range(200))
    with Engine.load(path, backend="cpu") as cpu, Engine.load(path, **options) as card:
        wanted, got = cpu.logits(tokens), card.logits(tokens)
    assert 0 < np.abs(got - wanted).max() < 0.05 * wanted.std()
