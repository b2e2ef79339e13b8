"""SmolLM3 from safetensors."""

import gguf

from bee_core.loading.convert_model import DecoderConversion


class SmolLM3(DecoderConversion):
    architecture = "smollm3"

    def write_keys(self, writer: gguf.GGUFWriter) -> None:
        super().write_keys(writer)
        interval = self.count("no_rope_layer_interval", 4)
        # Despite its name, the list holds 1 where a layer has RoPE.
        rotated = self.get("no_rope_layers", [(n + 1) % interval for n in range(self.layers)])
        if not isinstance(rotated, list) or len(rotated) < self.layers:
            raise self.checkpoint.damaged(f"has no_rope_layers unfit for {self.layers} layers")
        writer.add_array("smollm3.attention.rope_pattern", list(map(bool, rotated[: self.layers])))
