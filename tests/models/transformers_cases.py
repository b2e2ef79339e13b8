"""Tiny checkpoints in transformers' own layout, and the script that records their logits.

With torch and transformers installed, `python transformers_cases.py` rewrites the recording.
Nothing here imports Bee.
"""

from pathlib import Path

import numpy as np

RECORDING = Path(__file__).with_name("transformers_logits.npz")
VOCABULARY, WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_DIM = 272, 128, 192, 4, 2, 32
TOKENS = np.random.RandomState(0).randint(0, 256, 200)
KEPT = np.s_[7::16, :48]  # Some logits of some rows are enough, and keep the recording small.

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 64}
CASES = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"rope_type": "llama3", **LLAMA3, **ORIGINAL}),
    "linear": ("llama", {"rope_type": "linear", "factor": 4.0}),
    "qwen2": ("qwen2", {}),
    "yarn": ("qwen2", {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}),
    "yarn-betas": (
        "qwen2",
        {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4.0, "beta_slow": 0.25, **ORIGINAL},
    ),
}


def checkpoint(family):
    random = np.random.RandomState(1)  # The legacy generator, whose stream never changes.

    def matrix(rows, columns, gain=1.0):
        return random.standard_normal((rows, columns)) * gain / columns**0.5

    weights = {
        "model.embed_tokens.weight": matrix(VOCABULARY, WIDTH, WIDTH**0.5),
        "model.norm.weight": random.uniform(0.5, 1.5, WIDTH),
        "lm_head.weight": matrix(VOCABULARY, WIDTH, 2.5),
    }
    for number in range(2):
        layer = {
            "input_layernorm.weight": random.uniform(0.5, 1.5, WIDTH),
            "post_attention_layernorm.weight": random.uniform(0.5, 1.5, WIDTH),
            "self_attn.o_proj.weight": matrix(WIDTH, HEADS * HEAD_DIM),
            "mlp.gate_proj.weight": matrix(HIDDEN, WIDTH),
            "mlp.up_proj.weight": matrix(HIDDEN, WIDTH),
            "mlp.down_proj.weight": matrix(WIDTH, HIDDEN),
        }
        for name, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
            layer[f"self_attn.{name}_proj.weight"] = matrix(heads * HEAD_DIM, WIDTH, 1.3)
            if family == "qwen2":
                layer[f"self_attn.{name}_proj.bias"] = random.uniform(-1, 1, heads * HEAD_DIM)
        weights |= {f"model.layers.{number}.{name}": values for name, values in layer.items()}
    return {name: values.astype(np.float32) for name, values in weights.items()}


def record():
    import torch
    import transformers

    recording = {"version": transformers.__version__}
    for name, (family, scaling) in CASES.items():
        config = transformers.AutoConfig.for_model(
            family,
            vocab_size=VOCABULARY,
            hidden_size=WIDTH,
            intermediate_size=HIDDEN,
            num_hidden_layers=2,
            num_attention_heads=HEADS,
            num_key_value_heads=KV_HEADS,
            rms_norm_eps=2.0**-20,
            max_position_embeddings=256,
            rope_parameters={"rope_type": "default", "rope_theta": 10000.0, **scaling},
        )
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        model.load_state_dict({key: torch.tensor(v) for key, v in checkpoint(family).items()})
        with torch.no_grad():
            recording[name] = model(torch.tensor(TOKENS[None])).logits[0].numpy()[KEPT]
        recording[f"{name}-frequencies"] = model.model.rotary_emb.inv_freq.numpy()
    np.savez(RECORDING, **recording)


if __name__ == "__main__":
    record()
