"""Whisper: an audio encoder, the cross-attention keys and values of its output, and a text decoder."""

from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Self

from op_table import ggml
from op_table.errors import FormatError
from op_table.ggml import Tensor
from op_table.ggml.dims import Dim
from op_table.ggml.graph import Graph
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.models.attention import swap_heads_and_tokens
from ov_frontend.models.blocks import linear
from ov_frontend.models.hyperparameters import Hyperparameters
from ov_frontend.models.weights import Weights

# The names of the graphs' ports.
INPUT_FEATURES = "input_features"
ENCODER_HIDDEN_STATES = "encoder_hidden_states"
INPUT_IDS = "input_ids"
POSITION_IDS = "position_ids"
CAUSAL_MASK = "causal_mask"
LOGITS = "logits"
CROSS_QUERIES = "cross_queries"
CROSS_KEYS = "cross_keys"

_LAYER_NORM_EPS = 1e-5
_KV_ROLES = ("key", "value")


def format_cross_cache_name(layer: int, role: str) -> str:
    return f"cross.{layer}.{role}"


@dataclass(frozen=True)
class _ModuleWeights(Weights):
    """The weights whose names start with `prefix`. `weights / name` selects a submodule."""

    prefix: str = ""

    def __truediv__(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def qualify_name(self, name: str) -> str:
        return self.prefix + name


class Whisper:
    """Whisper's graphs.

    Activations are [features, positions, sequences], and heads are [head size, positions, heads, sequences].
    `cache_type` applies to the caches that are model inputs or outputs: a device reads its native type without a copy.
    """

    def __init__(self, file: GGUFFile, static: bool = False, cache_type: str = "f32") -> None:
        hparams = Hyperparameters(file)
        self.n_vocab = hparams.get_size("n_vocab")
        self.n_mels = hparams.get_size("n_mels")
        self.n_state = hparams.get_size("n_text_state")
        self.n_frames = hparams.get_size("n_audio_ctx")
        self.n_context = hparams.get_size("n_text_ctx")
        self._n_heads = hparams.get_size("n_text_head")
        self._n_audio_heads = hparams.get_size("n_audio_head")
        n_audio_state = hparams.get_size("n_audio_state")
        if self.n_state != n_audio_state or self.n_state % self._n_heads or self.n_state % self._n_audio_heads:
            raise FormatError(
                f"{file.path}: n_text_state ({self.n_state}) must equal n_audio_state ({n_audio_state}), and be "
                f"divisible by n_text_head ({self._n_heads}) and n_audio_head ({self._n_audio_heads})"
            )
        self._head_size = self.n_state // self._n_heads
        self._static = static
        self._cache_type = cache_type
        n_layers = hparams.get_size("n_text_layer")
        self.alignment_layers = range(n_layers // 2, n_layers)  # only their cross-attention tracks word timing

        weights = _ModuleWeights(file)
        self.encoder = self._build_encoder(weights / "encoder", hparams.get_size("n_audio_layer"))
        self.cross_kv = self._build_cross_kv(weights / "decoder", n_layers)
        self.decoder = self._build_decoder(weights / "decoder", n_layers)
        self.alignment = self._build_alignment()
        weights.check_all_used()

    @property
    def submodels(self) -> dict[str, Graph]:
        """The graphs that have weights, in execution order."""
        return {"encoder": self.encoder, "cross": self.cross_kv, "decoder": self.decoder}

    def _build_encoder(self, weights: _ModuleWeights, n_layers: int) -> Graph:
        x = ggml.new_tensor("f32", [2 * self.n_frames, self.n_mels], INPUT_FEATURES)
        x = _build_conv_layer(x, weights / "conv1", self.n_state, stride=1)
        x = _build_conv_layer(x, weights / "conv2", self.n_state, stride=2)
        x = ggml.cont(ggml.transpose(x)) + weights("positional_embedding", self.n_state, self.n_frames)
        for layer in range(n_layers):
            block = weights / f"blocks.{layer}"
            q, k, v = _project_qkv(_apply_layer_norm(x, block / "attn_ln"), block / "attn", self._n_audio_heads)
            x = x + _build_self_attention(q, k, v, None, block / "attn")
            x = x + _build_mlp(x, block)
        return Graph.of(_apply_layer_norm(x, weights / "ln_post").named(ENCODER_HIDDEN_STATES))

    def _build_cross_kv(self, weights: _ModuleWeights, n_layers: int) -> Graph:
        encoder_states = ggml.new_tensor("f32", [self.n_state, self.n_frames], ENCODER_HIDDEN_STATES)
        caches = []
        for layer in range(n_layers):
            for role in _KV_ROLES:
                projection = linear(encoder_states, weights / f"blocks.{layer}.cross_attn", role, self.n_state)
                heads = _split_heads(projection, self._n_heads)
                caches.append(ggml.cast(heads, self._cache_type).named(format_cross_cache_name(layer, role)))
        return Graph.of(*caches)

    def _build_decoder(self, weights: _ModuleWeights, n_layers: int) -> Graph:
        """Return a graph that outputs each sequence's last logits, and the queries for the `alignment` graph."""
        n_tokens = ggml.symbol("n_tokens", max=self.n_context)
        n_past: Dim
        if self._static:
            n_seqs: Dim = 1
            n_kv: Dim = self.n_context
            n_past = ggml.symbol("n_past", max=self.n_context - n_tokens)
        else:
            n_seqs = ggml.symbol("n_seqs")
            n_kv = ggml.symbol("n_kv")
            n_past = n_kv - n_tokens
        input_ids = ggml.reshape(ggml.new_tensor("i32", [n_tokens, n_seqs], INPUT_IDS), n_tokens * n_seqs)
        position_ids = ggml.new_tensor("i32", [n_tokens], POSITION_IDS)
        mask = ggml.new_tensor("f32", [n_kv, n_tokens], CAUSAL_MASK)
        embeddings = weights("token_embedding.weight", self.n_state, self.n_vocab)
        x = ggml.reshape(ggml.get_rows(embeddings, input_ids), self.n_state, n_tokens, n_seqs)
        x = x + ggml.get_rows(weights("positional_embedding", self.n_state, self.n_context), position_ids)

        writes: list[Tensor] = []
        cross_queries = []
        for layer in range(n_layers):
            block = weights / f"blocks.{layer}"
            q, *new_kv = _project_qkv(_apply_layer_norm(x, block / "attn_ln"), block / "attn", self._n_heads)
            k, v = (self._create_self_attention_cache(f"self.{layer}.{role}", n_kv, n_seqs) for role in _KV_ROLES)
            writes += [_write_cache_rows(heads, cache, n_past) for heads, cache in zip(new_kv, (k, v), strict=True)]
            x = x + _build_self_attention(q, k, v, mask, block / "attn")

            q = linear(_apply_layer_norm(x, block / "cross_attn_ln"), block / "cross_attn", "query", self.n_state)
            cross_queries.append(q)
            x = x + linear(self._compute_cross_attention(q, layer), block / "cross_attn", "out", self.n_state)
            x = x + _build_mlp(x, block)

        last_row = ggml.view_3d(x, self.n_state, 1, n_seqs, x.nb[1], x.nb[2], (n_tokens - 1) * x.nb[1])
        logits = ggml.mul_mat(embeddings, _apply_layer_norm(last_row, weights / "ln")).named(LOGITS)
        alignment_queries = reduce(partial(ggml.concat, dim=0), cross_queries[self.alignment_layers.start :])
        return Graph.of(logits, alignment_queries.named(CROSS_QUERIES), writes=writes)

    def _build_alignment(self) -> Graph:
        """Return a graph without weights that outputs one layer's cross-attention probabilities for each head."""
        n_tokens = self.n_context if self._static else ggml.symbol("n_tokens")
        queries = ggml.new_tensor("f32", [self.n_state, n_tokens], CROSS_QUERIES)
        return Graph.of(self._compute_cross_probabilities(queries, CROSS_KEYS).named("attention"))

    def _compute_cross_attention(self, queries: Tensor, layer: int) -> Tensor:
        # With FLASH_ATTN_EXT, the CPU plugin would transpose all keys at every step.
        values = ggml.transpose(self._create_cross_attention_cache(format_cross_cache_name(layer, "value")))
        heads = ggml.mul_mat(values, self._compute_cross_probabilities(queries, format_cross_cache_name(layer, "key")))
        return ggml.cont(swap_heads_and_tokens(heads), *queries.ne)

    def _compute_cross_probabilities(self, queries: Tensor, key_cache_name: str) -> Tensor:
        # All sequences share one audio input, so flattening their queries into one sequence avoids repeating the cache.
        q = ggml.scale(queries, self._head_size**-0.5)
        q = _split_heads(ggml.reshape(q, self.n_state, queries.size // self.n_state), self._n_heads)
        return ggml.soft_max(ggml.mul_mat(self._create_cross_attention_cache(key_cache_name), q))

    def _create_self_attention_cache(self, name: str, n_kv: Dim, n_seqs: Dim) -> Tensor:
        ne = [self._head_size, n_kv, self._n_heads, n_seqs]
        if self._static:
            return ggml.new_tensor(self._cache_type, ne, name, cache="slots")
        return ggml.new_tensor("f32", ne, name, cache="append")

    def _create_cross_attention_cache(self, name: str) -> Tensor:
        return ggml.new_tensor(self._cache_type, [self._head_size, self.n_frames, self._n_heads], name)


def _build_conv_layer(x: Tensor, weights: Weights, width: int, stride: int) -> Tensor:
    """Convolve `x`, [time, channels], and apply GELU. A 2D convolution of height 1 is three times as fast as IM2COL."""
    length, n_channels = x.ne[:2]
    kernel = ggml.reshape(weights("weight", 3, n_channels, width), 3, 1, n_channels, width)
    y = ggml.conv_2d_direct(kernel, ggml.reshape(x, length, 1, n_channels), stride, 1, 1, 0, 1, 1)
    y = ggml.gelu_erf(y + ggml.reshape(weights("bias", 1, width), 1, 1, width))
    return ggml.reshape(y, y.ne[0], width)


def _apply_layer_norm(x: Tensor, weights: Weights) -> Tensor:
    return ggml.norm(x, _LAYER_NORM_EPS) * weights("weight", x.ne[0]) + weights("bias", x.ne[0])


def _build_mlp(x: Tensor, weights: _ModuleWeights) -> Tensor:
    h = linear(_apply_layer_norm(x, weights / "mlp_ln"), weights, "mlp.0")
    return linear(ggml.gelu_erf(h), weights, "mlp.2", x.ne[0])


def _project_qkv(x: Tensor, weights: Weights, n_heads: int) -> list[Tensor]:
    return [_split_heads(linear(x, weights, name, x.ne[0]), n_heads) for name in ("query", *_KV_ROLES)]


def _split_heads(x: Tensor, n_heads: int) -> Tensor:
    return swap_heads_and_tokens(ggml.reshape(x, x.ne[0] // n_heads, n_heads, *x.ne[1:3]))


def _write_cache_rows(rows: Tensor, cache: Tensor, n_past: Dim) -> Tensor:
    _, nb1, nb2, nb3 = cache.nb
    head_size, n_tokens, n_heads, n_seqs = rows.ne
    return ggml.cpy(rows, ggml.view_4d(cache, head_size, n_tokens, n_heads, n_seqs, nb1, nb2, nb3, n_past * nb1))


def _build_self_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, weights: Weights) -> Tensor:
    heads = ggml.flash_attn_ext(q, k, v, mask, ggml.to_int(q.ne[0]) ** -0.5).named(weights.qualify_name("attention"))
    width = heads.ne[0] * heads.ne[1]
    return linear(ggml.reshape(heads, width, *heads.ne[2:]), weights, "out", width)
