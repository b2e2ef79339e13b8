"""A language model as an embedder, such as Qwen3-Embedding: its graph up to the final norm."""

from __future__ import annotations

import re
from collections.abc import Callable

import attrs

from bee_core import ModelError
from bee_core.contracts.model import Model
from bee_core.contracts.ops import Attention, DeltaRule, Graph, Norm, Op, Select, StoreKeys
from bee_core.contracts.weights import ModelFile

from .embedder import Recipe
from .pooling import Classifier

_OWN_KEYS = (".pooling_type", ".classifier.output_labels")


def describe(
    file: ModelFile, pooling: str, describe_decoder: Callable[[ModelFile], Model]
) -> Model:
    metadata = {key: value for key, value in file.metadata.items() if not key.endswith(_OWN_KEYS)}
    weights = {name: each for name, each in file.weights.items() if not name.startswith("cls.")}
    model = describe_decoder(attrs.evolve(file, metadata=metadata, weights=weights))
    ops = model.graph.ops
    cut = next(place for place, op in enumerate(ops) if isinstance(op, Select))
    select, norm = ops[cut : cut + 2]
    if not (isinstance(select, Select) and isinstance(norm, Norm)):
        raise ModelError(f"Bee cannot use a {file.architecture} model as an embedder. Use another.")
    hidden = (*_on_one_layer(ops[:cut]), attrs.evolve(norm, x=select.x))
    template = str(file.metadata.get("tokenizer.chat_template.rerank", ""))
    if template and re.findall(r"\{(query|document)\}", template) != ["query", "document"]:
        raise file.damaged("has a rerank template without one {query} and then one {document}")
    recipe = Recipe(
        pooling,
        model.trained_context,
        norm.out.width,
        classifier=Classifier.read(file, model.width, softmax=True) if pooling == "rank" else None,
        causal=True,
        template=template,
        packs=not any(isinstance(op, DeltaRule) for op in ops),  # Each slot would need a state.
    )
    return attrs.evolve(model, file=file, graph=Graph(hidden, norm.out), embedder=recipe.plan())


def _on_one_layer(ops: tuple[Op, ...]) -> tuple[Op, ...]:
    """No key outlives its own layer, so layers of one shape can share one layer of cache."""
    layers = [op for op in ops if isinstance(op, StoreKeys)]
    shares = any(isinstance(op, Attention) and not op.store for op in layers)
    if shares or len({(op.kv_heads, op.head_dim) for op in layers}) > 1:
        return ops
    return tuple(attrs.evolve(op, layer=0) if isinstance(op, StoreKeys) else op for op in ops)
