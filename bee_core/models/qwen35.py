"""Qwen 3.5 and 3.6: Gated DeltaNet layers, with gated attention in every few."""

from collections.abc import Callable

from ..contracts.model import Model
from ..contracts.ops import DeltaRule, Mlp, Value
from ..contracts.options import Settings
from ..contracts.weights import ModelFile
from .builder import ExpertsBlock, GraphBuilder
from .decoder import DecoderFile


def describe(file: ModelFile, settings: Settings) -> Model:
    decoder = DecoderFile(file, settings)
    return describe_hybrid(decoder, decoder.mlp)


def describe_hybrid(decoder: DecoderFile, mlp: Callable[[int], Mlp | ExpertsBlock]) -> Model:
    decoder.ignore("v.", "mm.", "mtp.")  # Ollama keeps the image encoder and the MTP block here.
    graph, x = decoder.begin()
    outputs = []
    recurrent = _recurrent_blocks(decoder)
    for block in range(decoder.layers):
        # Recurrent layers and cache layers are each numbered among their own kind.
        layer = recurrent[:block].count(recurrent[block])
        normed = graph.norm(x, decoder.norm(f"blk.{block}.attn_norm"))
        if recurrent[block]:
            x = _delta_net(decoder, graph, normed, block, layer, residual=x)
        else:
            attention = decoder.attention(block, head_norms=True, gated=True)
            x = graph.attention(normed, attention, layer=layer, rope=decoder.rope, residual=x)
        normed = graph.norm(x, decoder.norm(f"blk.{block}.post_attention_norm"))
        x = graph.feed_forward(normed, mlp(block), residual=x)
        outputs.append(x)
    return decoder.finish(graph, outputs)


def _recurrent_blocks(decoder: DecoderFile) -> list[bool]:
    interval = decoder.file.count("full_attention_interval", 4)
    # Ollama gives no KV heads to a recurrent layer, and says so in no other way.
    kv_heads = decoder.each_layer("attention.head_count_kv", lambda _: decoder.heads)

    def recurrent(block: int) -> bool:
        return kv_heads[block] == 0 if 0 in kv_heads else (block + 1) % interval != 0

    return list(map(bool, decoder.each_layer("attention.recurrent_layers", recurrent)))


def _delta_net(
    decoder: DecoderFile, graph: GraphBuilder, x: Value, block: int, layer: int, residual: Value
) -> Value:
    # The header borrows Mamba's words for these sizes.
    file = decoder.file
    key_heads, key_dim = file.count("ssm.group_count"), file.count("ssm.state_size")
    value_heads, inner = file.count("ssm.time_step_rank"), file.count("ssm.inner_size")
    channels = 2 * key_heads * key_dim + inner
    ssm = f"blk.{block}.ssm"
    bias = f"{ssm}_dt" if decoder.has(f"{ssm}_dt") else f"{ssm}_dt.bias"  # The first is Ollama's.

    qkv, z, beta, alpha = graph.project(
        x,
        *decoder.projections(block, "attn_qkv_gate", attn_qkv=channels, attn_gate=inner),
        *decoder.projections(block, "ssm_beta_alpha", ssm_beta=value_heads, ssm_alpha=value_heads),
    )
    mixed = graph.emit(
        DeltaRule,
        inner,
        qkv=qkv,
        z=z,
        beta=beta,
        alpha=alpha,
        layer=layer,
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=inner // value_heads,
        convolution=decoder.tensor(f"{ssm}_conv1d.weight", channels, file.count("ssm.conv_kernel")),
        decay=decoder.tensor(f"{ssm}_a", value_heads),
        alpha_bias=decoder.tensor(bias, value_heads),
        norm=decoder.tensor(f"{ssm}_norm.weight", inner // value_heads),
        epsilon=decoder.epsilon,
    )
    return graph.linear(mixed, decoder.linear(f"{ssm}_out", decoder.width, inner), residual)
