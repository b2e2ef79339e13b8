import concurrent.futures
import errno
import json
import math
import os
import resource

import gguf
import numpy as np
import pytest
import safetensors.numpy

from bee_core import BeeError, ConfigError, ModelError, progress
from bee_core.cli.convert import COMMAND
from bee_core.contracts.options import Settings
from bee_core.loading import convert as conversion
from bee_core.loading.convert import convert
from bee_core.loading.gguf_file import open_gguf
from bee_core.loading.safetensors_file import open_safetensors
from bee_core.loading.weight_types import CONVERSION_TYPES
from bee_core.testing.driver import drive
from bee_core.testing.reference import REFERENCE
from bee_core.testing.tiny_models import CHATML, describe
from bee_core.text.tokenizer import Tokenizer

HEAD_DIM, THETA = 32, 5000.0
FREQUENCIES = THETA ** -(np.arange(0, HEAD_DIM, 2) / HEAD_DIM)
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/model.gguf"


def checkpoint_logits(tensors, tokens, frequencies, magnitude):
    """The forward pass in the checkpoint's own layout: RoPE pairs a head's two halves."""
    angles = np.arange(len(tokens))[:, None, None] * frequencies
    future = np.triu(np.full((len(tokens),) * 2, -np.inf), 1)

    def norm(x, name):
        weight = tensors.get(f"{name}.weight")
        return x if weight is None else x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def heads(x, name):
        x = norm(linear(x, f"{name}_proj").reshape(len(x), -1, HEAD_DIM), f"{name}_norm")
        if not name.endswith("v"):
            turned = (x[..., :16] + 1j * x[..., 16:]) * np.exp(1j * angles) * magnitude
            x = np.concatenate([turned.real, turned.imag], -1)
        return x.repeat(4 // x.shape[1], 1)

    x = tensors["model.embed_tokens.weight"][tokens].astype(np.float64)
    for layer in ("model.layers.0", "model.layers.1"):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(h, f"{layer}.self_attn.{name}") for name in "qkv")
        weights = np.exp(np.einsum("qhd,khd->hqk", q, k) / HEAD_DIM**0.5 + future)
        mixed = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
        x = x + linear(mixed.reshape(len(x), -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(h, f"{layer}.mlp.gate_proj"), linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    head = "lm_head" if "lm_head.weight" in tensors else "model.embed_tokens"
    return linear(norm(x, "model.norm"), head)


def stretched(rope_type):
    """Each method's frequencies and magnitude, from its paper."""
    turns = 64 * FREQUENCIES / math.tau
    last_blended = math.ceil(HEAD_DIM * math.log(64 / math.tau) / (2 * math.log(THETA)))
    kept = {
        "default": 1,
        "linear": 0,
        "llama3": np.clip((turns - 1) / 3, 0, 1),
        "yarn": np.clip(1 - np.arange(16) / last_blended, 0, 1),
    }[rope_type]
    return FREQUENCIES * (kept + (1 - kept) / 4), 1 + 0.1 * math.log(4) * (rope_type == "yarn")


@pytest.mark.parametrize(
    ("model_type", "rope_type", "options"),
    [
        ("llama", "default", {"tie_word_embeddings": True}),
        ("llama", "llama3", {"shards": 3}),
        ("mistral", "linear", {"dtype": "float16"}),
        ("qwen2", "default", {"dtype": "float32"}),
        ("qwen3", "yarn", {}),
    ],
)
def test_converted_model_gives_the_checkpoints_logits(
    checkpoint, output, model_type, rope_type, options
):
    rope = {"rope_type": rope_type, "rope_theta": THETA, **STRETCH}
    folder, tensors = checkpoint(model_type, rope_parameters=rope, **options)
    convert(folder, output, "f32")
    tokens = np.random.default_rng(0).integers(0, 256, 48).tolist()
    with drive(REFERENCE, describe(open_gguf(output)).graph) as driver:
        logits = driver.prefill(tokens)
    expected = checkpoint_logits(tensors, tokens, *stretched(rope_type))
    np.testing.assert_allclose(logits, expected, atol=0.05)  # The cache is f16.


@pytest.mark.parametrize("weight_type", CONVERSION_TYPES)
def test_every_type_is_written_in_chunks(checkpoint, output, weight_type, monkeypatch):
    monkeypatch.setattr(conversion, "_CHUNK_VALUES", 500)
    folder, tensors = checkpoint()
    convert(folder, output, weight_type)
    written = {tensor.name: tensor for tensor in gguf.GGUFReader(output).tensors}
    keys = tensors["model.layers.1.self_attn.k_proj.weight"].reshape(2, 2, 16, 64)
    neighbours = np.stack([keys[:, 0], keys[:, 1]], axis=2).reshape(64, 64)
    expected = gguf.quantize(neighbours, gguf.GGMLQuantizationType[weight_type])
    assert written["blk.1.attn_k.weight"].data.tobytes() == expected.tobytes()
    assert written["output_norm.weight"].tensor_type.name == "F32"
    head = "Q8_0" if weight_type.startswith("Q") else weight_type
    assert written["output.weight"].tensor_type.name == head


def test_vocabulary_and_template_carry_over(checkpoint, output):
    folder, _ = checkpoint()
    (folder / "generation_config.json").write_text('{"eos_token_id": [267, 266]}')
    convert(folder, output)
    file = open_gguf(output)
    tokenizer = Tokenizer(file)
    assert tokenizer.encode("<think> the<|im_end|>") == [268, 259, 267]
    assert tokenizer.decode([268, 259, 267, 287]) == "<think> the"
    assert (len(tokenizer), tokenizer.eos, tokenizer.end_tokens) == (288, 267, {265, 266, 267})
    assert file.metadata["tokenizer.chat_template"] == CHATML


def split_by(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    bytes_only = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
    return {"type": "Sequence", "pretokenizers": [split, bytes_only]}


def edit_tokenizer(folder, model=(), **stages):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"].update(model)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | stages))


@pytest.mark.parametrize(("digits", "name"), [(r"\p{N}", "qwen2"), (r"\p{N}{1,3}", "llama-bpe")])
def test_pretokenizer_is_recognised_by_its_rules(checkpoint, output, digits, name):
    folder, _ = checkpoint()
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|" + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )  # fmt: skip
    edit_tokenizer(folder, {"ignore_merges": name == "llama-bpe"}, pre_tokenizer=split_by(pattern))
    convert(folder, output)
    assert open_gguf(output).metadata["tokenizer.ggml.pre"] == name
    edit_tokenizer(folder, pre_tokenizer=split_by(r"\w+"))
    with pytest.raises(ModelError, match="rules that Bee does not know"):
        convert(folder, output)


def test_sentencepiece_is_rebuilt_from_merges(checkpoint, output):
    folder, _ = checkpoint()
    texts = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "ab", "<0x21>"]
    model = {"vocab": {text: i for i, text in enumerate(texts)}, "merges": ["a b", "▁ a"]}
    model |= {"byte_fallback": True, "unk_token": "<unk>"}
    edit_tokenizer(folder, model, added_tokens=[], pre_tokenizer={"type": "Metaspace"})
    convert(folder, output)
    tokens = Tokenizer(open_gguf(output)).encode("ab a!")
    assert [texts[token] for token in tokens] == ["<s>", "▁", "ab", "▁a", "<0x21>"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_type": "gemma3"}, "gemma3.*llama"),
        ({"quantization_config": {}}, "already quantised"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"model_type": "mistral", "sliding_window": 64}, "sliding"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 2**30}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1.*no part"),
        ({"intermediate_size": 32}, r"gate_proj.*\(96, 64\).*\(32, 64\)"),
        ({"change": {"lm_head.weight": None}}, "lacks the tensor lm_head"),
        ({"change": {"model.norm.weight": np.full(64, np.nan, "f4")}}, "model.norm.*NaN"),
        ({"change": {"lm_head.weight": np.full((288, 64), 1e6, "f4")}}, "too large.*bf16"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(checkpoint, output, options, cause):
    with pytest.raises(ModelError, match=cause):
        convert(checkpoint(**options)[0], output, "f16")
    assert not list(output.parent.iterdir())


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("content", [None, b"", b"[]", b'{"model": 3}', b"\xff" * 99])
def test_damaged_checkpoints_give_one_line(checkpoint, output, name, content):
    folder, _ = checkpoint()
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_bytes(content)
    with pytest.raises(ModelError, match=r"\A[^\n]*checkpoint[^\n]*\Z"):
        convert(folder, output)


def test_shards_are_checked(checkpoint):
    folder, tensors = checkpoint(shards=2)
    for name, weight in open_safetensors(folder).items():
        np.testing.assert_array_equal(weight.floats(), tensors.pop(name))
    assert not tensors
    shard = folder / "model-00002-of-00002.safetensors"
    os.truncate(shard, shard.stat().st_size - 1)
    with pytest.raises(ModelError, match=r"00002-of.*truncated"):
        open_safetensors(folder)
    shard.unlink()
    with pytest.raises(ModelError, match=r"00002-of.*missing"):
        open_safetensors(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../elsewhere"}}')
    with pytest.raises(ModelError, match="beside it"):
        open_safetensors(folder)
    (folder / "model.safetensors.index.json").write_text(
        f'{{"weight_map": {{"a": "{"x" * 300}"}}}}'
    )
    with pytest.raises(ModelError, match="missing"):
        open_safetensors(folder)


def test_an_empty_tensor_is_passed_over(tmp_path):
    header = b'{"a": {"dtype": "F32", "shape": [0, 4], "data_offsets": [0, 0]}}'
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert open_safetensors(tmp_path) == {}


def test_an_interruption_leaves_the_old_output(checkpoint, output, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    output.write_bytes(b"GGUF old")
    monkeypatch.setattr(gguf, "quantize", interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert(checkpoint()[0], output)
    assert [path.read_bytes() for path in output.parent.iterdir()] == [b"GGUF old"]


def test_running_out_of_room_leaves_the_old_output(checkpoint, output):
    folder, _ = checkpoint()
    output.write_bytes(b"GGUF old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(BeeError, match=f"{os.strerror(errno.EFBIG)}.*free space"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        try:
            convert(folder, output)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in output.parent.iterdir()] == [b"GGUF old"]


def test_writers_at_once_leave_one_whole_file(checkpoint, output, tmp_path):
    folder, _ = checkpoint()
    output.with_name("model.gguf.partial").write_bytes(b"from a killed writer" * 99_999)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: convert(folder, output), range(4)))
    convert(folder, tmp_path / "alone.gguf")
    alone = (tmp_path / "alone.gguf").read_bytes()
    assert [path.read_bytes() for path in output.parent.iterdir()] == [alone]


def test_only_a_gguf_is_ever_replaced(checkpoint):
    folder, _ = checkpoint()
    for target in (folder / "model.safetensors", folder):
        with pytest.raises(ConfigError, match="not a GGUF"):
            convert(folder, target)


def test_command_names_its_output_and_reports_only_when_asked(
    checkpoint, tmp_path, monkeypatch, capsys
):
    settings = Settings({"source": str(checkpoint()[0]), "outfile": None, "type": "f16"})
    monkeypatch.chdir(tmp_path)
    for enabled, report in ((False, ""), (True, "Converting checkpoint to F16\n")):
        monkeypatch.setattr(progress, "_enabled", enabled)
        assert COMMAND.run(settings) == 0
        assert capsys.readouterr() == ("checkpoint-F16.gguf\n", report)
    assert open_gguf("checkpoint-F16.gguf").architecture == "llama"
    with pytest.raises(ConfigError, match="not a folder"):
        COMMAND.run(settings.replace(source="./absent"))


@pytest.mark.parametrize("prefix", ["model.text_model.", "language_model.model."])
def test_a_multimodal_checkpoint_gives_its_language_model(checkpoint, output, prefix):
    folder, tensors = checkpoint()
    convert(folder, output)
    alone = output.read_bytes()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "eyes", "text_config": config}))
    nested = {name.replace("model.", prefix): values for name, values in tensors.items()}
    nested["model.vision_model.norm.weight"] = np.ones(4, np.float32)
    safetensors.numpy.save_file(nested, folder / "model.safetensors")
    convert(folder, output)
    assert output.read_bytes() == alone


def test_a_decoder_saved_by_sentence_transformers_keeps_its_pooling(checkpoint, tmp_path):
    folder, tensors = checkpoint("qwen3")
    bare = {name[6:]: each for name, each in tensors.items() if name.startswith("model.")}
    safetensors.numpy.save_file(
        {name: each.astype("f4") for name, each in bare.items()}, folder / "model.safetensors"
    )
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    text, end = {"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "<|endoftext|>"}}
    tokenizer["post_processor"] = {"type": "TemplateProcessing", "single": [text, end]}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "1_Pooling").mkdir()
    pooling = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling | {"include_prompt": True}))

    def converted(*modules):
        kinds = [{"type": f"sentence_transformers.models.{name}"} for name in modules]
        (folder / "modules.json").write_text(json.dumps(kinds))
        convert(folder, tmp_path / "embedder.gguf", "F32")
        return open_gguf(tmp_path / "embedder.gguf")

    file = converted("Transformer", "Pooling", "Normalize")
    keys = ("qwen3.pooling_type", "tokenizer.ggml.add_eos_token", "tokenizer.ggml.eos_token_id")
    assert [file.metadata[key] for key in keys] == [gguf.PoolingType.LAST, True, 265]
    np.testing.assert_array_equal(file.weight("output_norm.weight").floats(), bare["norm.weight"])
    with pytest.raises(ModelError, match="Dense"):
        converted("Transformer", "Pooling", "Dense")
