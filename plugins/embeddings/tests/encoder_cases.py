"""Tiny encoders in transformers' own layout, and the script that records what they give.

With torch and transformers installed, `python encoder_cases.py` rewrites the recording, which also
holds the answers of three published models. Nothing here imports Bee.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

RECORDING = Path(__file__).with_name("encoder_outputs.npz")
WIDTH, HIDDEN, LAYERS, CONTEXT = 64, 96, 2, 160
QUERY = "Which bee makes honey?"
TEXTS = [
    "A honey bee makes honey.",
    "Naïve CAFÉ owners,\tin 東京 \U0001f41d, don't\x07 know  ﬁve unaffable facts…",
    "The river runs to the sea. " * 4,
    "x",
]
CASES = {
    "bert": ("bert", "BertModel"),
    "bert-reranker": ("bert", "BertForSequenceClassification"),
    "roberta-reranker": ("xlm-roberta", "XLMRobertaForSequenceClassification"),
}
PUBLISHED = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
_LETTERS = "abcdefghijklmnopqrstuvwxyz"


def tokenizer_of(model_type):
    """Its tokenizer.json, and its size."""
    if model_type == "bert":
        special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
        pieces = [*special, *_LETTERS, *(f"##{x}" for x in _LETTERS), *".,?", "honey", "##ing"]
        rules = {"clean_text": True, "handle_chinese_chars": True, "lowercase": True}
        parts = {
            "normalizer": {"type": "BertNormalizer", **rules},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
            "model": {
                "type": "WordPiece",
                "vocab": {piece: number for number, piece in enumerate(pieces)},
                "unk_token": "[UNK]",
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 100,
            },
        }
    else:
        special = ["<s>", "<pad>", "</s>", "<unk>"]
        pieces = [*special, *_LETTERS, *"▁.,?", "▁honey", "▁bee", "▁the", "er"]
        steps = [{"type": "WhitespaceSplit"}, {"type": "Metaspace", "replacement": "▁"}]
        ends = {"cls": ["<s>", 0], "sep": ["</s>", 2]}
        scored = [[piece, -2.0 - number / 9] for number, piece in enumerate(pieces)]
        parts = {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "post_processor": {
                "type": "RobertaProcessing",
                "trim_offsets": True,
                "add_prefix_space": True,
            }
            | ends,
            "model": {"type": "Unigram", "unk_id": 3, "vocab": scored},
        }
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": n, "content": text, "special": True, **flags} for n, text in enumerate(special)]
    return {"version": "1.0", "added_tokens": added, **parts}, len(pieces)


def write_checkpoint(folder, case):
    model_type, kind = CASES[case]
    tokenizer, size = tokenizer_of(model_type)
    is_bert, random = model_type == "bert", np.random.RandomState(0)
    config = {
        "model_type": model_type,
        "architectures": [kind],
        "vocab_size": size + 3,
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 2,
        "max_position_embeddings": CONTEXT + 2 * (not is_bert),
        "type_vocab_size": 1 + is_bert,
        "pad_token_id": int(not is_bert),
        "layer_norm_eps": 1e-5,
        "hidden_act": "gelu",
    }
    tables = {
        "word": size + 3,
        "position": config["max_position_embeddings"],
        "token_type": 1 + is_bert,
    }
    shapes = {"embeddings.LayerNorm": (WIDTH,), "pooler.dense": (WIDTH, WIDTH)}
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        squares = ("self.query", "self.key", "self.value", "output.dense")
        shapes |= {f"{layer}.attention.{name}": (WIDTH, WIDTH) for name in squares}
        shapes |= {f"{layer}.{name}output.LayerNorm": (WIDTH,) for name in ("", "attention.")}
        shapes |= {
            f"{layer}.intermediate.dense": (HIDDEN, WIDTH),
            f"{layer}.output.dense": (WIDTH, HIDDEN),
        }
    prefix = "" if case == "bert" else "bert." if is_bert else "roberta."
    shapes = {prefix + name: shape for name, shape in shapes.items()}
    if case == "bert-reranker":
        shapes["classifier"] = (1, WIDTH)
    elif case == "roberta-reranker":
        shapes |= {"classifier.dense": (WIDTH, WIDTH), "classifier.out_proj": (1, WIDTH)}
    tensors = {
        f"{prefix}embeddings.{name}_embeddings.weight": random.randn(rows, WIDTH)
        for name, rows in tables.items()
    }
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = random.randn(*shape) * 0.2 + (len(shape) == 1)
        tensors[f"{name}.bias"] = random.randn(shape[0]) * 0.2
    folder.mkdir()
    save_file(
        {name: each.astype("f4") for name, each in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def record(folder):
    """Each text's ids, and its mean-pooled vector or its score against the query."""
    import tokenizers
    import torch
    import transformers

    config = json.loads((folder / "config.json").read_text())
    kind = getattr(transformers, config["architectures"][0])
    settings = kind.config_class.from_dict(config | {"num_labels": 1})
    model = kind(settings).eval()
    weights = {
        name: torch.tensor(each) for name, each in load_file(folder / "model.safetensors").items()
    }
    assert not model.load_state_dict(weights, strict=False).missing_keys
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    reranks, outputs = "Classification" in kind.__name__, []
    for text in TEXTS:
        encoded = tokenizer.encode(QUERY, text) if reranks else tokenizer.encode(text)
        result = model(torch.tensor([encoded.ids]), token_type_ids=torch.tensor([encoded.type_ids]))
        outputs.append(result[0][0, 0] if reranks else result[0][0].mean(0))
    ids = [token for text in TEXTS for token in tokenizer.encode(text).ids]
    return np.array(ids), torch.stack(outputs).detach().numpy()


if __name__ == "__main__":
    from huggingface_hub import hf_hub_download

    recorded = {}
    with tempfile.TemporaryDirectory() as root:
        folders = {case: write_checkpoint(Path(root, case), case) for case in CASES}
        for repository in PUBLISHED:
            for file in ("config.json", "tokenizer.json", "model.safetensors"):
                folders[repository] = Path(hf_hub_download(repository, file)).parent
        for name, folder in folders.items():
            key = name.rpartition("/")[2]
            recorded[f"{key}.ids"], recorded[key] = record(folder)
    np.savez_compressed(RECORDING, **recorded)
