"""A tiny SmolVLM checkpoint and conversations for it.

Run this file where transformers is installed to record its results in smol_case.npz.
"""

import io
import json
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image

# As in the 2.2B model, a tile is not a whole number of patches.
TILE, PATCH, SCALE, WIDTH, HIDDEN, TEXT_WIDTH, VOCABULARY = 60, 14, 2, 64, 96, 64, 304
MARKERS = ["<s>", "</s>", "<fake_token_around_image>", "<image>", "<end_of_utterance>"]
MARKERS += ["<global-img>", *(f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7))]
# Like the published one, it spaces an image differently and skips content that is a string.
TEMPLATE = (
    "<s>{% for turn in messages %}{{ turn.role }}:"
    "{{ '' if turn.content[0].type == 'image' else ' ' }}"
    "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}"
    "{% endfor %}<end_of_utterance>\n{% endfor %}assistant:"
)


def picture(width, height):
    noise = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(noise).save(file, "PNG")
    return {"type": "image", "image": file.getvalue()}


def turn(role, *parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": role, "content": content}


# Each with the tiles along an image's longer side.
CASES = {
    "text": (3, [turn("user", "Hello")]),
    "wide": (3, [turn("user", picture(100, 37), "What?")]),
    "one tile": (1, [turn("user", "See ", picture(90, 70))]),
    "sliver": (3, [turn("user", picture(400, 1), picture(1, 1), "Both?")]),
    "chat": (
        3,
        [
            turn("user", picture(50, 130), "A?"),
            turn("assistant", "B."),
            turn("user", "And\n", picture(301, 202), "\nthis?"),
        ],
    ),
}


def tensors():
    tower, text = "model.vision_model", "model.text_model"
    shapes = {
        f"{tower}.embeddings.patch_embedding": (WIDTH, 3, PATCH, PATCH),
        f"{tower}.embeddings.position_embedding": ((TILE // PATCH) ** 2, WIDTH),
        f"{tower}.post_layernorm": (WIDTH,),
        "model.connector.modality_projection.proj": (TEXT_WIDTH, WIDTH * SCALE**2),
        f"{text}.embed_tokens": (VOCABULARY, TEXT_WIDTH),
        f"{text}.norm": (TEXT_WIDTH,),
        "lm_head": (VOCABULARY, TEXT_WIDTH),
    }
    for layer in (f"{tower}.encoder.layers.{number}" for number in range(2)):
        shapes |= {f"{layer}.self_attn.{x}_proj": (WIDTH, WIDTH) for x in ("q", "k", "v", "out")}
        shapes |= {f"{layer}.layer_norm{x}": (WIDTH,) for x in (1, 2)}
        shapes |= {f"{layer}.mlp.fc1": (HIDDEN, WIDTH), f"{layer}.mlp.fc2": (WIDTH, HIDDEN)}
    layer, square = f"{text}.layers.0", (TEXT_WIDTH, TEXT_WIDTH)
    shapes |= {f"{layer}.self_attn.{x}_proj": square for x in "qkvo"}
    shapes |= {f"{layer}.mlp.{x}_proj": square for x in ("gate", "up", "down")}
    shapes |= {f"{layer}.{x}_layernorm": (TEXT_WIDTH,) for x in ("input", "post_attention")}
    rng, found = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        values = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        found[f"{name}.weight"] = 1 + values / 5 if len(shape) == 1 else values
        if name.startswith(tower) and "position" not in name:
            found[f"{name}.bias"] = rng.normal(0, 0.2, shape[0])
    return {name: values.astype(np.float16) for name, values in found.items()}


def tokenizer():
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    words = [chr(byte if byte in printable else next(stand_ins)) for byte in range(256)] + ["ĊĊ"]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "added_tokens": [
            {"id": number, "content": marker, "special": True, **flags}
            for number, marker in enumerate(MARKERS, len(words))
        ],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False},
        "model": {
            "type": "BPE",
            "vocab": {word: number for number, word in enumerate(words)},
            "merges": [["Ċ", "Ċ"]],
        },
    }


def write_checkpoint(folder, span=3):
    def sizes(width, hidden, layers, heads):
        keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        return dict(zip(keys, (width, hidden, layers, heads), strict=True))

    text = {"model_type": "llama", "vocab_size": VOCABULARY, "max_position_embeddings": 512}
    files = {
        "config.json": {
            "model_type": "idefics3",
            "scale_factor": SCALE,
            "image_token_id": 257 + MARKERS.index("<image>"),
            "pad_token_id": 0,
            "tie_word_embeddings": False,
            "text_config": text | sizes(TEXT_WIDTH, TEXT_WIDTH, 1, 1),
            "vision_config": {"image_size": TILE, "patch_size": PATCH} | sizes(WIDTH, HIDDEN, 2, 2),
        },
        "preprocessor_config.json": {
            "image_mean": [0.4, 0.5, 0.6],
            "image_std": [0.3, 0.5, 0.4],
            "max_image_size": {"longest_edge": TILE},
            "size": {"longest_edge": span * TILE},
        },
        "tokenizer.json": tokenizer(),
        "tokenizer_config.json": {"eos_token": "</s>", "chat_template": TEMPLATE},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    safetensors.numpy.save_file(tensors(), folder / "model.safetensors")
    return folder


def record(folder, span, messages):
    import torch
    import transformers as hf

    write_checkpoint(folder, span)
    model = hf.Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    processor = hf.Idefics3Processor(
        hf.Idefics3ImageProcessorPil.from_pretrained(folder),
        hf.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")),
        image_seq_len=(TILE // PATCH // SCALE) ** 2,
        chat_template=TEMPLATE,
    )
    parts = [part for message in messages for part in message["content"]]
    images = [Image.open(io.BytesIO(part["image"])) for part in parts if "image" in part]
    text = processor.apply_chat_template(messages)
    inputs = processor(text=text, images=images or None, return_tensors="pt")
    with torch.no_grad():
        return inputs["input_ids"][0].numpy(), model(**inputs).logits[0, :, :16].numpy()


if __name__ == "__main__":
    results = {}
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            results[f"{name} tokens"], results[f"{name} logits"] = record(Path(scratch), *case)
    np.savez_compressed(Path(__file__).with_suffix(".npz"), **results)
