"""The feature x backend matrix, read off the declarations that negotiation uses."""

from __future__ import annotations

from ..contracts.backend import Backend
from .registry import Registry

# Model features, by the op that sets them apart.
MODEL_OPS = {
    "dense models": "Attention",
    "routed experts": "Experts",
    "Gated DeltaNet": "DeltaRule",
}


def feature_matrix(registry: Registry) -> dict[str, dict[str, str]]:
    """For each feature and backend: "yes", "no", or "slow" for a codec run through NumPy."""
    columns = {name: _column(registry, backend) for name, backend in registry.backends.items()}
    features = next(iter(columns.values()), {})
    return {
        feature: {name: cells[feature] for name, cells in columns.items()} for feature in features
    }


def _column(registry: Registry, backend: Backend) -> dict[str, str]:
    def word(supported: bool) -> str:
        return "yes" if supported else "no"

    cells = {feature: word(op in backend.ops) for feature, op in MODEL_OPS.items()}
    for name in registry.codecs:
        slow = registry.runs(name, backend.name) and (name, backend.name) not in registry.kernels
        cells[f"cache {name}"] = "slow" if slow else word(registry.runs(name, backend.name))
    for name, strategy in registry.strategies.items():
        cells[f"strategy {name}"] = word(strategy.features <= backend.features)
    for name in registry.media:
        cells[name] = word({"Input", "Attention"} <= backend.ops)
    return cells
