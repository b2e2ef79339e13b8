"""The trainer, on the CPU, for a tiny target."""

# ruff: noqa: E402 - the imports wait for the check that PyTorch is there.

import itertools
import json

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="the trainer needs the `train` extra")

from bee_spec_dflash.drafter import describe as describe_drafter
from bee_spec_dflash.train import COMMAND, fitting, job
from bee_spec_dflash.train.conversations import Author, Conversation
from bee_spec_dflash.train.network import Network
from bee_spec_dflash.train.sampler import Sampler
from bee_spec_dflash.train.sheets import Sheet, sheets
from bee_spec_dflash.train.teacher import Separately
from bee_spec_dflash.train.workspace import Workspace

from bee_core import BeeError, Engine
from bee_core.loading.gguf_file import open_gguf
from bee_core.plugins.settings import OptionTable
from bee_core.testing.driver import Feed, drive
from bee_core.testing.reference import REFERENCE
from bee_core.testing.tiny_models import describe, tiny_model, write_tiny_model
from bee_core.text.chat_template import ChatTemplate
from bee_core.text.tokenizer import Tokenizer

CPU = torch.device("cpu")
BRIEFLY = {"conversations": 4, "steps": 2, "length": 64, "block_size": 4, "device": "cpu"}
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
GPU = pytest.param("cuda", marks=[pytest.mark.cuda, NO_GPU])


@pytest.fixture(autouse=True)
def one_seeded_thread():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Attention is turned down: the text of a plain random model is too chaotic to learn."""
    shape = {"width": 64, "hidden": 128, "heads": 2, "kv_heads": 1, "head_dim": 32}
    weights = tiny_model("llama", **shape).file.weights
    tensors = {name: 0.15 * w.floats() for name, w in weights.items() if "attn_output" in name}
    path = tmp_path_factory.mktemp("target") / "target.gguf"
    return write_tiny_model(path, "llama", tensors=tensors, **shape)


def settings(target, output, **options):
    given = {"model": target, "output": output} | BRIEFLY | options
    return OptionTable(COMMAND.options).resolve(given)


def target_logits(graph, line):
    """Of some conversations, packed end to end."""
    network, length = Network(CPU), sum(len(each.tokens) for each in line)
    sheet = Sheet([line], 1, length)
    tokens, starts = torch.tensor(sheet.tokens), torch.tensor(sheet.starts)
    positions = torch.arange(length) - starts
    (logits,) = network.run(graph, tokens, positions, Separately(starts), [graph.result])
    return logits[0].float().cpu().numpy()


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_the_target_in_pytorch_gives_the_references_logits(architecture):
    graph, tokens = tiny_model(architecture).graph, np.arange(40, 80)
    line = [Conversation(np.arange(90, 99), 3, True), Conversation(tokens, 3, True)]
    with drive(REFERENCE, graph) as driver:
        assert np.abs(target_logits(graph, line)[9:] - driver.prefill(tokens)).max() < 0.05


def test_batched_greedy_answers_are_the_targets_own():
    """Conversations follow one another in a row, and share the template's opening."""
    model = tiny_model("qwen3", can_end=True, seed=1)
    vocabulary, steps = Tokenizer(model.file), itertools.count()
    author = Author(vocabulary, ChatTemplate.from_file(model.file, vocabulary), ["Mine?"], 64)
    sampler = Sampler(model, Network(CPU), 4, 64)
    scripts = author.scripts(0, np.random.default_rng(0))
    written = list(author.write(sampler, scripts, lambda: next(steps) < 200))
    assert sum(each.greedy for each in written[4:]) >= 2
    for conversation in written:
        tokens, answer, greedy = conversation
        assert vocabulary.decode(tokens[:answer].tolist(), special=True).endswith("assistant\n")
        choices = target_logits(model.graph, [conversation]).argmax(1)
        assert (choices[answer - 1 : -1] == tokens[answer:]).all() or not greedy
    assert any("Mine?" in vocabulary.decode(each.tokens.tolist()) for each in written)


@pytest.mark.cuda
@NO_GPU
@pytest.mark.parametrize(("group", "head_dim"), [(3, 64), (1, 80), (8, 128)])
def test_the_gpus_decoding_attention_is_pytorchs(group, head_dim):
    from bee_spec_dflash.train.decode_attention import attend

    shapes = [(4, 2, rows, head_dim) for rows in (group, 150, 150)]
    q, k, v = (torch.randn(shape, device="cuda").bfloat16() for shape in shapes)
    positions = torch.tensor([0, 63, 64, 149], device="cuda")
    seen = torch.arange(150, device="cuda") <= positions[:, None, None, None]
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), seen, scale=0.1
    )
    assert (attend(q, k, v, positions, 0.1) - expected).abs().max() < 0.02


def test_sheets_hold_every_conversation_once():
    lengths = np.random.default_rng(0).integers(4, 65, 100)
    given = [Conversation(np.full(size, n + 1), 2, True) for n, size in enumerate(lengths)]
    packed = list(sheets(given, 8, 64))
    tokens = np.concatenate([sheet.tokens for sheet in packed])
    assert np.bincount(tokens.ravel())[1:].tolist() == lengths.tolist()
    assert sum(sheet.can_anchor.sum() for sheet in packed) == (lengths - 3).sum()
    assert (tokens > 0).mean() > 0.8


def test_the_written_drafter_gives_the_engine_the_logits_that_were_trained(
    target, tmp_path, monkeypatch
):
    students = []
    monkeypatch.setattr(job, "_judge", lambda student, _: students.append(student))
    monkeypatch.setattr(job.blueprint, "SMALL_VOCABULARY", 0)
    job.train(settings(target, tmp_path / "drafter.gguf", type="f16", steps=10))
    (student,) = students
    tokens, anchors = np.arange(60, 100, dtype=np.int32), [9, 10, 30]
    line = [Conversation(tokens[:7], 2, True), Conversation(tokens, 9, True)]
    lesson = student.lesson(Sheet([line], 1, 64))
    trained = student.logits(lesson, torch.tensor([anchors]) + 7, torch.full((1, 3), 7))
    trained = trained[0].detach().numpy()

    model, file = describe(open_gguf(target)), open_gguf(tmp_path / "drafter.gguf")
    drafter = describe_drafter(file, model)
    graphs = {"context": drafter.context, "draft": drafter.draft}
    assert len(drafter.token_ids) == trained.shape[-1] < model.vocabulary_size
    with drive(REFERENCE, graphs, recent=64) as driver:
        for anchor, expected in zip(anchors, trained, strict=True):
            driver.reset()
            taps = {"taps": lesson.taps[0, 7 : 7 + anchor].numpy()}
            driver.run(Feed(tokens[:anchor]), role="prefill", graph="context", inputs=taps)
            block = Feed([tokens[anchor], *[drafter.mask_token] * 3], parents=[-1, 0, 1, 2])
            assert np.abs(driver.run(block, graph="draft").result[1:] - expected).max() < 0.05


def tokens_per_step(target, drafter):
    options = {"threads": 1, "ctx_size": 256, "backend": "cpu", "spec_dm_adaptive": False}
    with Engine.load(target, spec_draft_model=drafter, **options) as engine:
        chats = [[{"role": "user", "content": word}] for word in ("Zebra", "quilt", "Onyx")]
        results = [engine.generate(chat, temperature=0, max_tokens=33) for chat in chats]
    return 3 * 32 / sum(result.timings["verify_steps"] for result in results)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", GPU])
def test_training_raises_acceptance_in_the_engine(target, tmp_path, capsys, device):
    output, options = tmp_path / "drafter.gguf", {"conversations": 400, "device": device}
    job.train(settings(target, output, **options, steps=0))
    untrained = tokens_per_step(target, output)
    assert COMMAND.run(settings(target, output, **options, steps=120, json=True)) == 0
    report = json.loads(capsys.readouterr().out)
    trained = tokens_per_step(target, output)
    assert untrained < 1.15 < 2 < trained
    assert report["held_out"] > 0
    assert report["tokens_per_step"] > 2
    assert open_gguf(output).weights["blk.0.ffn_up.weight"].type == "Q5_0"


def test_the_whole_run_works_in_a_gpus_precision(target, tmp_path, monkeypatch):
    def in_bfloat16(device):
        network = Network(device)
        network.dtype = torch.bfloat16
        return network

    monkeypatch.setattr(job, "Network", in_bfloat16)
    assert job.train(settings(target, tmp_path / "drafter.gguf"))["steps"] == 2
    weights = open_gguf(tmp_path / "drafter.gguf").weights.values()
    assert all(np.isfinite(weight.floats()).all() for weight in weights)


def test_an_interrupted_run_goes_on_where_it_was(target, tmp_path, monkeypatch):
    output, step, taken = tmp_path / "drafter.gguf", fitting.Fitting._step, []

    def interrupted_once(self, *arguments):
        taken.append(self.steps)
        if len(taken) == 4:
            raise KeyboardInterrupt
        return step(self, *arguments)

    monkeypatch.setattr(fitting, "SAVE_SECONDS", 0)
    monkeypatch.setattr(fitting.Fitting, "_step", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        job.train(settings(target, output, steps=5))
    assert not output.exists()
    made = len(Workspace(output, {}).conversations()[0])
    assert job.train(settings(target, output, steps=5))["steps"] == 5
    assert taken == [0, 1, 2, 3, 3, 4]
    assert len(Workspace(output, {}).conversations()[0]) == made

    with pytest.raises(BeeError, match="another --block-size"):
        job.train(settings(target, output, block_size=8))
    (tmp_path / "drafter.gguf.training" / "drafter.pt").write_bytes(b"cut short")
    with pytest.raises(BeeError, match=r"drafter.pt is damaged"):
        job.train(settings(target, output))


def test_bad_requests_are_refused_before_any_work(target, tmp_path):
    output, hybrid = tmp_path / "drafter.gguf", write_tiny_model(tmp_path / "h.gguf", "qwen35")
    for options, named in [
        (settings(target, target), "a model, not a drafter"),
        (settings(target, None), "-o DRAFTER"),
        (settings(hybrid, output), "qwen35.*DeltaRule"),
        (settings(target, output, prompts=tmp_path / "absent.txt"), "absent.txt"),
    ]:
        with pytest.raises(BeeError, match=named):
            job.train(options)
    assert [path.name for path in tmp_path.iterdir()] == ["h.gguf"]
