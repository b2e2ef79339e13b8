"""BERT and XLM-RoBERTa checkpoints as GGUF, with a cross-encoder's pooler and classifier."""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np

from bee_core import ModelError
from bee_core.contracts.conversion import Checkpoint, Tensor
from bee_core.contracts.weights import Weight

from .vocabularies import WORD_START

_MODULES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
    "pooler.dense": "cls",
    "classifier": "cls.output",
    "classifier.dense": "cls",
    "classifier.out_proj": "cls.output",
}
_NAME = re.compile(r"(?:(?:bert|roberta)\.)?(?:encoder\.layer\.(\d+)\.)?(.*)\.(\w+)")
_PARTS = {"weight": "weight", "gamma": "weight", "bias": "bias", "beta": "bias"}
_UNUSED = re.compile(r".*\.(position_ids|token_type_ids)|(cls|lm_head)\..*")  # For pre-training.
_EXACT = ("position_embd", "token_types", "cls", "cls.output")


class BertConversion:
    architecture = "bert"

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        config = checkpoint.config
        for key, usual in (("hidden_act", "gelu"), ("position_embedding_type", "absolute")):
            if config.get(key, usual) != usual:
                raise self._unsupported(f"{key} = {config[key]!r:.40}")
        self._reranks = "ForSequenceClassification" in str(config.get("architectures"))
        # RoBERTa counts its positions from after the padding token's id.
        self._skipped = 0 if config["model_type"] == "bert" else self._count("pad_token_id") + 1

    def tensors(self, weights: Mapping[str, Weight]) -> list[Tensor]:
        tensors = []
        pools = self._reranks and "classifier.weight" in weights  # RoBERTa's head has its own.
        for source, weight in weights.items():
            if _UNUSED.fullmatch(source) or ("pooler." in source and not pools):
                continue
            match = _NAME.fullmatch(source)
            if not match or match[2] not in _MODULES or match[3] not in _PARTS:
                raise self._unsupported(f"the tensor {source!r:.80}")
            module, shape, rows = _MODULES[match[2]], weight.shape, None
            if module == "position_embd":
                rows = np.arange(self._skipped, weight.rows)
                shape = (len(rows), weight.columns)
            name = f"{f'blk.{match[1]}.' if match[1] else ''}{module}.{_PARTS[match[3]]}"
            tensors.append(Tensor(name, shape, (weight,), rows=rows, exact=module in _EXACT))
        return tensors

    def write_keys(self, writer: gguf.GGUFWriter) -> None:
        writer.add_block_count(self._count("num_hidden_layers"))
        writer.add_context_length(self._count("max_position_embeddings") - self._skipped)
        writer.add_embedding_length(self._count("hidden_size"))
        writer.add_feed_forward_length(self._count("intermediate_size"))
        writer.add_head_count(self._count("num_attention_heads"))
        writer.add_token_type_count(self._count("type_vocab_size"))
        writer.add_causal_attention(False)
        if self._reranks:
            writer.add_pooling_type(gguf.PoolingType.RANK)
        try:
            writer.add_layer_norm_eps(float(self._checkpoint.config.get("layer_norm_eps", 1e-12)))
            self._write_vocabulary(writer, self._checkpoint.json("tokenizer.json"))
        except (LookupError, TypeError, ValueError, AttributeError) as fault:
            raise self._checkpoint.damaged(f"has a malformed tokenizer ({fault!r:.60})") from None

    def _write_vocabulary(self, writer: gguf.GGUFWriter, tokenizer: dict[str, Any]) -> None:
        model, normalizer = tokenizer["model"], tokenizer.get("normalizer") or {}
        special = {each["content"] for each in tokenizer["added_tokens"]}
        padding = range(len(model["vocab"]), self._count("vocab_size"))
        if isinstance(model["vocab"], list):
            texts = [text for text, _ in model["vocab"]]
            tokens, roles = texts, ("<s>", "</s>", "<unk>")
            writer.add_tokenizer_model("t5")
            writer.add_token_scores(
                [float(score) for _, score in model["vocab"]] + [0.0] * len(padding)
            )
            writer.add_add_space_prefix(True)
            writer.add_remove_extra_whitespaces(True)
            for step in normalizer.get("normalizers", [normalizer]):
                if rules := step.get("precompiled_charsmap"):
                    writer.add_precompiled_charsmap(base64.b64decode(rules))
        elif "merges" not in model and normalizer.get("type") == "BertNormalizer":
            texts = sorted(model["vocab"], key=model["vocab"].get)
            tokens = [text if text in special else _marked(text) for text in texts]
            roles = ("[CLS]", "[SEP]", "[UNK]")
            writer.add_tokenizer_model("bert")
            for key in ("lowercase", "strip_accents"):
                if normalizer.get(key) is not None:
                    writer.add_bool(f"tokenizer.ggml.normalizer.{key}", normalizer[key])
        else:
            raise self._unsupported("a tokenizer that is neither WordPiece nor Unigram")
        kinds = [
            gguf.TokenType.CONTROL if text in special else gguf.TokenType.NORMAL for text in texts
        ]
        writer.add_token_list([*tokens, *(f"[PAD{token}]" for token in padding)])
        writer.add_token_types([*kinds, *[gguf.TokenType.UNUSED] * len(padding)])
        first, last, unknown = map(texts.index, roles)
        writer.add_bos_token_id(first)
        writer.add_eos_token_id(last)
        writer.add_sep_token_id(last)
        writer.add_unk_token_id(unknown)
        writer.add_add_bos_token(True)
        writer.add_add_eos_token(True)

    def _count(self, key: str) -> int:
        value = self._checkpoint.config.get(key)
        if type(value) is not int or not 0 <= value < 2**24:
            raise self._checkpoint.damaged(f"has {value!r:.40} where {key} needs a count")
        return value

    def _unsupported(self, what: str) -> ModelError:
        return ModelError(f"{self._checkpoint.folder}: Bee cannot convert an encoder with {what}.")


def _marked(piece: str) -> str:
    return piece[2:] if piece.startswith("##") and len(piece) > 2 else WORD_START + piece
