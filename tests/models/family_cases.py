"""A tiny model of each family, with weights from a seed, and the script that records its logits.

With torch and transformers installed, `python family_cases.py` rewrites the recording. It holds
the names and shapes of each model's tensors, and some logits. Nothing here imports Bee.
"""

import json
import zlib
from pathlib import Path

import numpy as np

RECORDING = Path(__file__).with_name("family_logits.npz")
TOKENS = np.random.RandomState(0).randint(3, 256, 160)
KEPT = np.s_[7::12, :48]

COMMON = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "rms_norm_eps": 2.0**-20,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
PLAIN = {"rope_type": "default", "rope_theta": 10000.0}
YARN = {**PLAIN, "rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {**PLAIN, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4 = {
    "tie_word_embeddings": True,
    "layer_types": [SLIDING, FULL],
    "sliding_window": 24,
    "global_head_dim": 128,
    "final_logit_softcapping": 10.0,
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        SLIDING: PLAIN,
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
SHORT_FACTORS, LONG_FACTORS = np.linspace(1, 2, 24), np.linspace(1, 30, 24)

# Each case's model_type, and how its config differs from COMMON.
CASES = {
    "qwen3": ("qwen3", {"rope_parameters": PLAIN}),
    "qwen3vl": ("qwen3_vl_text", {"rope_parameters": PLAIN | {"mrope_section": [12, 10, 10]}}),
    "qwen3moe": (
        "qwen3_moe",
        {"rope_parameters": PLAIN, "num_experts": 4, "norm_topk_prob": True, **EXPERTS},
    ),
    "qwen35": ("qwen3_5_text", HYBRID),
    "qwen35moe": (
        "qwen3_5_moe_text",
        {"num_experts": 4, "shared_expert_intermediate_size": 64, **EXPERTS, **HYBRID},
    ),
    "smollm3": ("smollm3", {"rope_parameters": PLAIN, "no_rope_layers": [0, 1]}),
    "mistral3": (
        "ministral3",
        {
            "rope_parameters": YARN
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.25}
        },
    ),
    "phi3": (
        "phi3",
        {
            "hidden_size": 256,
            "sliding_window": 40,
            "original_max_position_embeddings": 64,
            "rope_parameters": {
                **PLAIN,
                "rope_type": "longrope",
                "partial_rotary_factor": 0.75,
                "short_factor": SHORT_FACTORS.tolist(),
                "long_factor": LONG_FACTORS.tolist(),
            },
        },
    ),
    "granite": (
        "granite",
        {
            "rope_parameters": PLAIN,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.75,
            "attention_multiplier": 0.1875,
            "logits_scaling": 1.5,
        },
    ),
    "glm4moe": (
        "glm4_moe",
        {
            "rope_parameters": {**PLAIN, "partial_rotary_factor": 0.5},
            "attention_bias": True,
            "first_k_dense_replace": 1,
            "n_routed_experts": 4,
            "n_shared_experts": 2,
            "routed_scaling_factor": 2.5,
            **EXPERTS,
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        {
            "rope_parameters": YARN | {"truncate": False},
            "sliding_window": 24,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
        },
    ),
    "gemma3": (
        "gemma3_text",
        {
            "tie_word_embeddings": True,
            "num_hidden_layers": 6,
            "sliding_window": 24,
            "query_pre_attn_scalar": 64,
            "rope_parameters": {
                SLIDING: PLAIN,
                FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            },
        },
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"use_bidirectional_attention": "vision"},
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 32},
    ),
    "gemma4-e2b": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 288}
        | {"use_double_wide_mlp": True},
    ),
}

# Two cases are recorded inside their multimodal models, and see an image too. Bytes are tokens.
IMAGE = np.random.RandomState(0).randint(0, 256, (320, 512, 3), np.uint8)
BEFORE, AFTER = b"Look at this: ", b" What is in it? Say."
START, END, ROW = 272, 273, 274
TOWER = {"hidden_size": 64, "intermediate_size": 96}
SEEING = {
    "qwen3vl": {
        "model_type": "qwen3_vl",
        "vision_start_token_id": START,
        "vision_end_token_id": END,
        "vision_config": TOWER
        | {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 36}
        | {"deepstack_visual_indexes": [1]},
    },
    "gemma4": {
        "model_type": "gemma4",
        "vision_config": TOWER
        | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
        | {"head_dim": 32, "position_embedding_size": 32}
        | {"use_clipped_linears": True, "standardize": True},
    },
}


def config(case):
    model_type, own = CASES[case]
    return {"model_type": model_type, **COMMON, **own}


def tensor(case, name, shape):
    """The same values everywhere: the legacy generator's stream never changes."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if name.endswith(("_min", "_max")):
        return random.uniform(1.5, 2.5, shape) * (-1 if name.endswith("_min") else 1)
    if name.endswith("A_log"):  # Slow decay, so that old tokens still matter.
        return random.uniform(-4, -2, shape)
    if "bias" in name or name.endswith("sinks"):
        return random.uniform(-0.5, 0.5, shape)
    if len(shape) == 1:
        less_one = case in ("gemma3", "qwen35", "qwen35moe") and "linear_attn" not in name
        small = case.startswith("gemma4") and "k_norm" in name  # Its scores have no other scale.
        return (random.uniform(0.5, 1.5, shape) - less_one) * (0.2 if small else 1)
    inputs = shape[1] if case == "gpt-oss" and "experts" in name else shape[-1]
    if len(shape) == 5:  # A convolution over patches.
        inputs = np.prod(shape[1:])
    if "lm_head" in name or ("embed_tokens.weight" in name and case.startswith("gemma")):
        gain = 2.5
    elif "embed_tokens" in name:
        gain = inputs**0.5
    elif case == "gpt-oss" and "gate_up" in name:
        gain = 4.0  # So that the clamps come into play.
    else:
        gain = 0.25 if case == "gpt-oss" and "down" in name else 1.3
    return random.standard_normal(shape) * gain / inputs**0.5


def checkpoint(case, shapes):
    return {
        name: np.asarray(tensor(case, name, shape), np.float32) for name, shape in shapes.items()
    }


def seeded_model(case):
    """The model, and its tensors' shapes, with a language model's named as if it stood alone."""
    import torch
    import transformers

    whole, kind = config(case), transformers.AutoModelForCausalLM
    if case in SEEING:
        whole = SEEING[case] | {"text_config": whole, "image_token_id": ROW}
        kind = transformers.AutoModelForImageTextToText
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(whole)))
    model = kind.from_config(settings, attn_implementation="eager").eval()
    names = {name.replace("language_model.", ""): name for name in model.state_dict()}
    if settings.tie_word_embeddings:
        del names["lm_head.weight"]
    shapes = {alone: list(model.state_dict()[name].shape) for alone, name in names.items()}
    weights = {names[alone]: torch.tensor(v) for alone, v in checkpoint(case, shapes).items()}
    model.load_state_dict(weights, strict=False)
    return model, shapes


def image_inputs(case):
    import torch
    import transformers

    if case == "gemma4":
        inputs = transformers.Gemma4ImageProcessorPil(max_soft_tokens=70)([IMAGE])
        [rows] = inputs.pop("num_soft_tokens_per_image")
    else:
        halves = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        size = {"shortest_edge": 32**2, "longest_edge": 70 * 32**2}
        inputs = transformers.Qwen2VLImageProcessorPil(patch_size=16, size=size, **halves)([IMAGE])
        rows = np.prod(inputs["image_grid_thw"]) // 4
    tokens = np.array([[*BEFORE, START, *[ROW] * rows, END, *AFTER]])
    inputs = {**inputs, "input_ids": tokens, "mm_token_type_ids": (tokens == ROW).astype(int)}
    return {name: torch.tensor(np.array(values)) for name, values in inputs.items()}


def record():
    import torch
    import transformers

    torch.set_grad_enabled(False)
    recording = {"version": transformers.__version__}
    for case in CASES:
        model, shapes = seeded_model(case)
        recording[case] = model(torch.tensor(TOKENS[None])).logits[0].numpy()[KEPT]
        recording[f"{case}-shapes"] = json.dumps(shapes).encode()
        if case in SEEING:
            logits = model(**image_inputs(case)).logits[0].numpy()
            recording[f"{case}-image"] = logits[-len(AFTER) :, :32]
    np.savez_compressed(RECORDING, **recording)


if __name__ == "__main__":
    record()
