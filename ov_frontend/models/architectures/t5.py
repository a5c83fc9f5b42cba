"""T5: an encoder, the cross-attention keys and values of its output, and a decoder for one token per sequence."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from op_table import ggml
from op_table.errors import FormatError
from op_table.ggml import Tensor
from op_table.ggml.blocks import Array
from op_table.ggml.dims import Dim
from op_table.ggml.graph import Graph
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.models.attention import project_qkv, swap_heads_and_tokens
from ov_frontend.models.blocks import apply_scale, build_gated_ffn, linear, plain_ffn
from ov_frontend.models.encoder import EncoderBuilder
from ov_frontend.models.inputs import N_SEQS, N_TOKENS
from ov_frontend.models.weights import Weights

N_PAST = ggml.symbol("n_past")  # rows of a self-attention cache
N_SOURCE = ggml.symbol("n_source")  # rows of a cross-attention cache

MAX_DISTANCE = 128  # all greater distances share one bias

# The names of the input leaves.
RELATIVE_POSITIONS = "distances"  # clip(key position - query position, -MAX_DISTANCE, MAX_DISTANCE) + MAX_DISTANCE
PAST_MASK = "past_mask"
SOURCE_MASK = "source_mask"


@dataclass(frozen=True)
class _StackWeights(Weights):
    """The weights of the encoder stack or the decoder stack."""

    prefix: str = ""

    def qualify_name(self, name: str) -> str:
        return self.prefix + super().qualify_name(name)


def build_t5_encoder(builder: EncoderBuilder) -> Tensor:
    builder.weights.ignore_tensors("output.weight")  # some encoder-only files include it
    return _build_encoder_stack(builder)


class T5:
    """T5's graphs. A cache is [head size, rows, heads, sequences]; the decoder outputs new self-attention rows."""

    def __init__(self, file: GGUFFile, context: int | None = None, cache_type: str = "f32") -> None:
        self._builder = builder = EncoderBuilder(file, context)
        builder.hparams.get_choice("attention.causal", True)
        self._cache_type = cache_type
        n_layers = builder.hparams.get_size("decoder_block_count", builder.n_layers)
        bos_token_id = file.get_metadata("tokenizer.ggml.bos_token_id", int, 0)
        self.decoder_start_token_id = builder.hparams.get_size("decoder_start_token_id", bos_token_id, minimum=0)
        if self.decoder_start_token_id >= builder.n_vocab:
            raise FormatError(
                f"{file.path}: decoder_start_token_id = {self.decoder_start_token_id} is outside the vocabulary of "
                f"{builder.n_vocab} tokens"
            )
        encoder_states = _build_encoder_stack(builder)
        self._cross_kv_outputs: list[Tensor] = []
        self.decoder = self._build_decoder(encoder_states, n_layers)
        self.cross_kv = Graph.of(*self._cross_kv_outputs)
        builder.weights.ignore_tensors("cross_attn_rel_b.weight")  # the original checkpoints have it, but never use it
        self.encoder = builder.finalize_encoder(encoder_states)

    def _build_decoder(self, encoder_states: Tensor, n_layers: int) -> Graph:
        builder = self._builder
        stack = _select_stack(builder, "dec.")
        x = builder.embed()
        x = ggml.view_3d(x, builder.n_embd, 1, N_SEQS, x.nb[1], x.nb[2], 0)  # the only token, once n_tokens is bound
        past_mask = ggml.new_tensor("f32", [N_PAST + 1, 1, 1, N_SEQS], PAST_MASK)
        source_mask = ggml.new_tensor("f32", [N_SOURCE, 1, 1, N_SEQS], SOURCE_MASK)
        distances = ggml.new_tensor("i32", [N_PAST + 1, 1, N_SEQS], RELATIVE_POSITIONS)
        new_cache_rows = []
        for weights, mask in _iterate_layers(builder, stack, n_layers, distances, past_mask, bidirectional=False):
            h = builder.rms_norm(x, weights, "attn_norm")
            q, *new_kv = (_project_heads(builder, h, weights, f"attn_{role}") for role in "qkv")
            self_kv = []
            for heads, role in zip(new_kv, ("key", "value"), strict=True):
                new_row, cache = self._create_cache(heads, f"self.{weights.layer}.{role}", N_PAST)
                new_cache_rows.append(new_row.named(f"{cache.name}.out"))
                self_kv.append(ggml.concat(cache, new_row, 1))
            x = x + linear(_compute_single_token_attention(q, *self_kv, mask=mask), weights, "attn_o", builder.n_embd)

            cross_kv = []
            for role in ("key", "value"):
                name = f"cross.{weights.layer}.{role}"
                heads = _project_heads(builder, encoder_states, weights, f"cross_attn_{role[0]}")
                cache_rows, cache = self._create_cache(heads, name, N_SOURCE)
                self._cross_kv_outputs.append(cache_rows.named(name))
                cross_kv.append(cache)
            q = _project_heads(builder, builder.rms_norm(x, weights, "cross_attn_norm"), weights, "cross_attn_q")
            h = _compute_single_token_attention(q, *cross_kv, mask=source_mask)
            x = x + linear(h, weights, "cross_attn_o", builder.n_embd)
            x = x + _build_ffn(builder, x, weights)

        x = builder.rms_norm(x, stack, "output_norm")
        tied_embeddings = None
        if "output.weight" not in builder.weights:
            tied_embeddings = builder.weights("token_embd.weight", builder.n_embd, builder.n_vocab)
            x = apply_scale(x, builder.n_embd**-0.5)  # tied checkpoints are trained with it; llama.cpp omits it
        logits = linear(x, builder.weights, "output", builder.n_vocab, tied_embeddings)
        return Graph.of(logits.named("logits"), *new_cache_rows).bind(n_tokens=1)

    def _create_cache(self, heads: Tensor, name: str, n_rows: Dim) -> tuple[Tensor, Tensor]:
        """Return `heads` cast to the cache type, and a cache leaf with `n_rows` rows of that shape."""
        head_size, _, n_heads, _ = heads.ne
        cache = ggml.new_tensor(self._cache_type, [head_size, n_rows, n_heads, N_SEQS], name)
        return ggml.cast(heads, self._cache_type), cache


def _build_encoder_stack(builder: EncoderBuilder) -> Tensor:
    stack = _select_stack(builder, "enc.")
    x = builder.embed()
    distances = ggml.new_tensor("i32", [N_TOKENS, N_TOKENS], RELATIVE_POSITIONS)
    layers = _iterate_layers(builder, stack, builder.n_layers, distances, builder.padding_mask, bidirectional=True)
    for weights, mask in layers:
        q, k, v = map(swap_heads_and_tokens, project_qkv(builder, builder.rms_norm(x, weights, "attn_norm"), weights))
        heads = ggml.flash_attn_ext(q, k, v, mask, 1)
        x = x + linear(builder.to_batch_shape(heads), weights, "attn_o", builder.n_embd)
        x = x + _build_ffn(builder, x, weights)
    return builder.rms_norm(x, stack, "output_norm")


def _select_stack(builder: EncoderBuilder, prefix: str) -> Weights:
    return _StackWeights(**vars(builder.weights), prefix=prefix)


def _iterate_layers(
    builder: EncoderBuilder, stack: Weights, n_layers: int, distances: Tensor, mask: Tensor, bidirectional: bool
) -> Iterator[tuple[Weights, Tensor]]:
    """Yield each layer's weights, and `mask` plus its relative position bias, which defaults to that of layer 0."""
    n_heads = builder.hparams.get_size("attention.head_count")
    n_buckets = builder.hparams.get_size("attention.relative_buckets_count", minimum=4)
    if n_buckets // (4 if bidirectional else 2) >= MAX_DISTANCE:  # no distance would remain for the logarithmic buckets
        raise FormatError(f"{builder.hparams.file.path}: attention.relative_buckets_count cannot be {n_buckets}")
    bucket_indices = ggml.from_numpy(_compute_bucket_indices(n_buckets, bidirectional), "relative_buckets")

    def add_position_bias(weights: Weights) -> Tensor:
        bias_by_distance = ggml.get_rows(weights("attn_rel_b.weight", n_heads, n_buckets), bucket_indices)
        bias = ggml.get_rows(bias_by_distance, ggml.reshape(distances, distances.size))
        bias = ggml.cont(ggml.permute(ggml.reshape(bias, n_heads, *distances.ne[:3]), 2, 0, 1, 3))
        return ggml.repeat(mask, *bias.ne[:3], N_SEQS) + bias

    default_mask = add_position_bias(stack.select_layer(0))
    for weights in map(stack.select_layer, range(n_layers)):
        yield weights, add_position_bias(weights) if weights.layer and "attn_rel_b.weight" in weights else default_mask


def _compute_bucket_indices(n_buckets: int, bidirectional: bool) -> Array:
    """Return the bucket of each value of RELATIVE_POSITIONS: exact for short distances, and logarithmic beyond."""
    offsets = np.arange(-MAX_DISTANCE, MAX_DISTANCE + 1)
    n_per_direction = n_buckets // 2 if bidirectional else n_buckets
    distances = abs(offsets) if bidirectional else (-offsets).clip(0)
    n_exact = n_per_direction // 2
    fraction = np.log(distances.clip(n_exact) / n_exact) / math.log(MAX_DISTANCE / n_exact)
    # The epsilon keeps a distance on a bucket boundary from rounding down.
    log_indices = n_exact + np.floor(fraction * (n_per_direction - n_exact) + 1e-6)
    indices = np.minimum(np.minimum(distances, log_indices), n_per_direction - 1)
    return (indices + n_per_direction * (bidirectional & (offsets > 0))).astype("i4")


def _project_heads(builder: EncoderBuilder, x: Tensor, weights: Weights, name: str) -> Tensor:
    n_heads = builder.hparams.get_size("attention.head_count")
    head_size = builder.hparams.get_size("attention.key_length", builder.n_embd // n_heads)
    projection = linear(x, weights, name, head_size * n_heads)
    return swap_heads_and_tokens(ggml.reshape(projection, head_size, n_heads, *x.ne[1:3]))


def _compute_single_token_attention(q: Tensor, k: Tensor, v: Tensor, *, mask: Tensor) -> Tensor:
    # With FLASH_ATTN_EXT, the CPU plugin would transpose all keys at every step.
    heads = ggml.mul_mat(ggml.transpose(v), ggml.soft_max(ggml.mul_mat(k, q), mask))
    return ggml.reshape(heads, heads.ne[0] * heads.ne[2], 1, N_SEQS)


def _build_ffn(builder: EncoderBuilder, x: Tensor, weights: Weights) -> Tensor:
    x = builder.rms_norm(x, weights, "ffn_norm")
    if "ffn_gate.weight" in weights:
        return build_gated_ffn(x, weights, glu=ggml.geglu)
    return plain_ffn(x, weights, activation=ggml.relu)
