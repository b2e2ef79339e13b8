"""Find the model's projector, check that the two belong together, and describe what it needs."""

from __future__ import annotations

import functools

from bee_core import ConfigError, ModelError
from bee_core.contracts.media import MediaContext, MediaPlan
from bee_core.contracts.weights import ModelFile
from bee_core.loading.gguf_file import open_gguf
from bee_core.logs import get_logger

from . import picture_graph, tower
from .encoder import ImageEncoder
from .family import Family
from .fetching import fetch_projector
from .gemma4 import Gemma4
from .idefics import Idefics
from .projector import Projector
from .qwen import Qwen
from .qwen3vl import Qwen3VL

log = get_logger("vision")

FAMILIES: dict[str, type[Family]] = {"qwen3vl_merger": Qwen, "idefics3": Idefics, "gemma4v": Gemma4}


def plan(context: MediaContext) -> MediaPlan | None:
    settings = context.settings
    least, most = settings["image_min_tokens"], settings["image_max_tokens"]
    if 0 < most < least:
        raise ConfigError(
            f"--image-min-tokens {least} is above --image-max-tokens {most}. Change one of them."
        )
    read = functools.partial(open_gguf, mmap=settings["mmap"], mlock=settings["mlock"])
    if settings["mmproj"]:
        return _plan_for(read(settings["mmproj"]), context)
    # A model that no projector could suit never asks the hub for one.
    if not any(family.suits(context) for family in FAMILIES.values()):
        return None
    try:
        path = fetch_projector(settings["hf_repo"])
        return _plan_for(read(path), context) if path else None
    except ModelError as fault:  # The model was asked for, and still serves for text.
        log.warning(f"Running without images, as --no-mmproj would: {fault}")
        return None


def _plan_for(file: ModelFile, context: MediaContext) -> MediaPlan:
    kind = Projector.type_of(file)
    if kind not in FAMILIES:
        known = ", ".join(f"{family.title} ({name})" for name, family in FAMILIES.items())
        raise ModelError(f"{file.path} is a {kind!r:.40} projector. Use one for {known}.")
    chosen, target = FAMILIES[kind], context.target
    if chosen is Qwen and any(name.startswith("v.deepstack") for name in file.weights):
        chosen = Qwen3VL  # Its files have the same type.
    advice = "Use the projector that was published with the model."
    if not chosen.suits(context):
        raise ModelError(
            f"{file.path} is a projector for {chosen.title}, which "
            f"{target.file.path.name} is not. {advice}"
        )
    family = chosen(Projector(file), context)
    extra_vectors = target.file.count("n_deepstack_layers", 0, minimum=0)
    if len(family.tapped) != extra_vectors or extra_vectors > len(target.layer_outputs):
        raise ModelError(
            f"{file.path} has {len(family.tapped)} DeepStack layers, and "
            f"{target.file.path.name} takes {extra_vectors}. {advice}"
        )
    program = tower.describe(family)
    result, row = program.graphs["merger"].result, (1 + extra_vectors) * target.width
    if result and result.width != row:
        raise ModelError(
            f"{file.path} is a projector for a model {result.width // (1 + extra_vectors)} wide, "
            f"and {target.file.path.name} is {target.width} wide. {advice}"
        )
    return MediaPlan(
        program,
        functools.partial(ImageEncoder, family),
        on_host=not context.settings["mmproj_offload"],
        host_bytes=ImageEncoder.host_bytes(family, row),
        picture_graph=picture_graph.describe(family, target, extra_vectors),
        whole_rows=family.most_tokens if family.whole else 0,
    )
