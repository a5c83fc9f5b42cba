"""The parts of a graph that all decoders share: inputs, embeddings, caches and the output head."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from op_table import ggml
from op_table.errors import FormatError, InputError, UnsupportedError
from op_table.ggml import Tensor
from op_table.ggml.dims import Dim, multiply_dims, to_int
from op_table.ggml.graph import Graph
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.models.blocks import add_bias, apply_scale, apply_softcap, layer_norm, linear
from ov_frontend.models.hyperparameters import Hyperparameters
from ov_frontend.models.inputs import (
    ALL_HIDDEN_STATES,
    DEFAULT_VARIANT,
    FINAL_HIDDEN_STATES,
    INPUT_EMBEDDINGS,
    INPUT_IDS,
    IS_VALID,
    LAST_ROWS_SELECTOR,
    LOGITS_INDICES,
    N_KV,
    N_ROWS,
    N_SEQS,
    N_TOKENS,
    POSITION_IDS,
    SEQUENCE_INDICES,
    TOKEN_MASK,
    CausalMask,
    DecoderVariant,
)
from ov_frontend.models.weights import Weights

LAYER_NORM_EPS_KEY = "attention.layer_norm_epsilon"


class BatchLayout(Enum):
    """The layout of a batch. Except in EXPORT, a graph takes logits indices and only the active recurrent slots."""

    EXPORT = auto()  # [tokens, sequences], for OpenVINO GenAI or the caller of `convert`
    PAGED = auto()  # all tokens along the batch axis, as paged attention requires
    PADDED = auto()  # one sequence, whose chunk may end in padding


@dataclass(frozen=True)
class Decoder:
    graph: Graph  # its outputs are the logits, any hidden states, and each `slots` cache
    n_vocab: int
    trained_context: int  # the context length in training
    masks: tuple[CausalMask, ...]  # one per attention layer
    cache_variant: tuple[str, ...] = ()  # the tensors selected by the context length that affect the cached values
    draft_head: Decoder | None = None  # if it has one, its graph also outputs ALL_HIDDEN_STATES


class Builder:
    """The argument of a family's function, which returns the logits. Activations are [features, *batch_shape]."""

    supported_causal_values: tuple[bool, ...] = (True,)

    def __init__(
        self,
        file: GGUFFile,
        layout: BatchLayout,
        context: int | None = None,
        variant: DecoderVariant = DEFAULT_VARIANT,
        draft_head: Decoder | None = None,
    ) -> None:
        self._variant = variant
        self._draft_head = draft_head
        self.hparams = Hyperparameters(file)
        self.weights = Weights(file)
        if "prism.hadamard.version" in file.metadata:
            raise UnsupportedError(f"{file.path}: Hadamard-rotated weights (prism.hadamard) are not supported")
        self.hparams.get_choice("attention.causal", *self.supported_causal_values)
        self.n_embd = self.hparams.get_size("embedding_length")
        n_blocks = self.hparams.get_size("block_count")
        n_draft_layers = self.hparams.get_size("nextn_predict_layers", 0, minimum=0)
        self.n_layers = n_blocks - n_draft_layers
        if self.n_layers < 1:
            raise FormatError(
                f"{file.path}: nextn_predict_layers ({n_draft_layers}) must be less than block_count ({n_blocks})"
            )
        self._last_layer_index = self.n_layers - 1
        self.context = context or self.hparams.get_size("context_length")
        self.cache_variant: set[str] = set()
        self.rms_eps_key = "attention.layer_norm_rms_epsilon"

        self.layout = layout
        self.batch_shape: tuple[Dim, Dim] = (1, N_ROWS) if layout is BatchLayout.PAGED else (N_TOKENS, N_SEQS)
        is_export = layout is BatchLayout.EXPORT
        self._first_slot = ggml.symbol("slot") if is_export else 0
        self._n_slots = ggml.symbol("n_slots") if is_export else N_SEQS
        self.position_ids = ggml.reshape(ggml.new_tensor("i32", self.batch_shape, POSITION_IDS), N_ROWS)
        self._logits_indices = None if is_export else ggml.new_tensor("i32", [ggml.symbol("n_outputs")], LOGITS_INDICES)
        self._is_valid = ggml.new_tensor("f32", [1, *self.batch_shape], IS_VALID)
        self._embeddings = self.weights("token_embd.weight", self.n_embd, None)
        self.n_vocab = to_int(self._embeddings.ne[1])
        self.input_ids = ggml.reshape(ggml.new_tensor("i32", self.batch_shape, INPUT_IDS), N_ROWS)
        self.sequence_indices = ggml.new_tensor("i32", [N_SEQS], SEQUENCE_INDICES)

        self._row_selectors: dict[Dim, Tensor] = {}
        self._mask_leaves: dict[CausalMask, Tensor] = {}
        self._masks: list[CausalMask] = []
        self._kv_caches: dict[int | None, tuple[Tensor, Tensor]] = {}
        self._writes: list[Tensor] = []
        self._extra_outputs: list[Tensor] = []

    @property
    def rms_eps(self) -> float:
        return self.hparams.get_float(self.rms_eps_key)

    def embed(self, scale: float = 1) -> Tensor:
        """Return the token embeddings of the input ids, multiplied by `scale`. Input embeddings are not scaled."""
        x = ggml.get_rows(self._embeddings, self.input_ids).named("embeddings")
        if lora_factors := self.weights.get_lora_factors("token_embd.weight"):
            down, up = lora_factors
            x = x + ggml.mul_mat(up, ggml.get_rows(down, self.input_ids))
        x = apply_scale(self.to_batch_shape(x), scale)
        if not self._variant.takes_embeddings:
            return x
        token_mask = ggml.new_tensor("f32", [1, *self.batch_shape], TOKEN_MASK)
        return x * token_mask + ggml.new_tensor("f32", x.ne, INPUT_EMBEDDINGS)

    def embed_positions(self) -> Tensor:
        """Return the learned embeddings of the position ids."""
        table = self.weights("position_embd.weight", self.n_embd, None)
        if self.context > to_int(table.ne[1]):
            raise InputError(
                f"{self.hparams.file.path} has embeddings for only {table.ne[1]} positions; context is {self.context}"
            )
        return self.to_batch_shape(ggml.get_rows(table, self.position_ids))

    def layers(self) -> Iterator[Weights]:
        """Return an iterator over the weights of each layer."""
        return map(self.weights.select_layer, range(self.n_layers))

    def rms_norm(self, x: Tensor, weights: Weights, name: str) -> Tensor:
        gains = weights(name if name in weights else f"{name}.weight", x.ne[0])
        return add_bias(self.normalize_rms(x) * gains, weights, name).named(weights.qualify_name(name))

    def normalize_rms(self, x: Tensor) -> Tensor:
        """Return the RMS norm of `x` without learned gains."""
        return ggml.rms_norm(x, self.rms_eps)

    def layer_norm(self, x: Tensor, weights: Weights, name: str) -> Tensor:
        return layer_norm(x, weights, name, self.hparams.get_float(LAYER_NORM_EPS_KEY))

    def to_batch_shape(self, x: Tensor) -> Tensor:
        """Reshape `x` to [features, *batch_shape]."""
        return ggml.reshape(x, x.size // N_ROWS, *self.batch_shape)

    def to_sequence_shape(self, x: Tensor, *ne: Dim) -> Tensor:
        """Reshape `x` to [*ne, tokens, sequences], as a scan requires. By default `ne` is one feature dimension."""
        return ggml.reshape(x, *ne or [x.size // N_ROWS], N_TOKENS, N_SEQS)

    def update_kv_cache(
        self, k: Tensor, v: Tensor, weights: Weights, mask: CausalMask
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Append `k` and `v`, [head size, tokens, heads, sequences], to a new cache, and return `get_kv_cache`."""
        n_new, n_seqs = self.batch_shape
        layer = weights.layer

        def append_rows(role: str, rows: Tensor) -> Tensor:
            name = f"past_key_values.{layer}.{role}present.{layer}.{role}"  # OpenVINO GenAI expects this variable id
            head_size, _, n_heads, _ = rows.ne
            cache = ggml.new_tensor("f32", [head_size, N_KV, n_heads, n_seqs], name, cache="append")
            _, nb1, nb2, nb3 = cache.nb
            tail = ggml.view_4d(cache, head_size, n_new, n_heads, n_seqs, nb1, nb2, nb3, (N_KV - n_new) * nb1)
            self._writes.append(ggml.cpy(rows, tail))
            return cache

        self._kv_caches[layer] = append_rows("key", k), append_rows("value", v)
        return self.get_kv_cache(layer, mask)

    def get_kv_cache(self, layer: int | None, mask: CausalMask) -> tuple[Tensor, Tensor, Tensor]:
        """Return the keys and values of `layer`, and the leaf of `mask`. Call it once per attention node."""
        n_new, n_seqs = self.batch_shape
        if mask not in self._mask_leaves:
            self._mask_leaves[mask] = ggml.new_tensor("f32", [N_KV, n_new, 1, n_seqs], mask.name)
        self._masks.append(mask)
        return *self._kv_caches[layer], self._mask_leaves[mask]

    def create_recurrent_state(self, state_type: str, weights: Weights, *ne: Dim) -> Tensor:
        """Create a `slots` cache, and return a view of the active sequences' slots as [*ne, sequences]."""
        name = f"cache_params.{state_type}.{weights.layer}"
        cache = ggml.new_tensor("f32", [multiply_dims(ne), self._n_slots], name, cache="slots")
        active_slots = ggml.view_2d(cache, cache.ne[0], N_SEQS, cache.nb[1], self._first_slot * cache.nb[1])
        return ggml.reshape(active_slots, *ne, N_SEQS)

    def update_recurrent_state(self, state: Tensor, new_state: Tensor) -> None:
        self._writes.append(ggml.cpy(new_state, state))

    def select_last_rows(self, x: Tensor, row_count: Dim) -> Tensor:
        """Return the last `row_count` rows of `x` before any padding. `x` has that many rows before the new tokens."""
        _, row_stride, sequence_stride, _ = x.nb
        if self.layout is not BatchLayout.PADDED:
            return ggml.view_3d(x, x.ne[0], row_count, N_SEQS, row_stride, sequence_stride, N_TOKENS * row_stride)
        # A one-hot matmul selects them, because the compiler for NPU 3720 fails on a Gather of wide rows.
        if row_count not in self._row_selectors:
            name = f"{LAST_ROWS_SELECTOR}.{row_count}"
            self._row_selectors[row_count] = ggml.new_tensor("f32", [row_count, x.ne[1], N_SEQS], name)
        return ggml.out_prod(x, self._row_selectors[row_count])

    def mask_padding(self, x: Tensor, fill_value: float = 0) -> Tensor:
        """Set the padding rows of `x` to `fill_value`, which must leave a scan's state unchanged."""
        if self.layout is not BatchLayout.PADDED:
            return x
        masked = x * self._is_valid
        return masked + ggml.scale(self._is_valid, -fill_value, fill_value) if fill_value else masked

    def drop_unwanted(self, x: Tensor, weights: Weights) -> Tensor:
        """In the last layer, keep only the rows of `x` that need logits. Call it after a layer's last token mixing."""
        return x if self._draft_head or weights.layer != self._last_layer_index else self._select_logits_rows(x)

    def logits(
        self,
        x: Tensor,
        norm_name: str = "output_norm",
        *,
        use_layer_norm: bool = False,
        scale: float = 1,
        softcap: float = 0,
    ) -> Tensor:
        """Apply the final norm, which is an RMS norm unless `use_layer_norm`, and the output projection."""
        x = (self.layer_norm if use_layer_norm else self.rms_norm)(x, *self._locate_output_tensor(norm_name))
        if self._draft_head:
            self._extra_outputs.append(ggml.cont(x, self.n_embd, N_ROWS).named(ALL_HIDDEN_STATES))
            x = self._select_logits_rows(x)
        if self._variant.returns_hidden_states:
            self._extra_outputs.append(ggml.cont(x).named(FINAL_HIDDEN_STATES))
        weights, name = self._locate_output_tensor("output")
        tied_embeddings = None if f"{name}.weight" in weights else self._embeddings
        logits = linear(x, weights, name, self.n_vocab, tied_embeddings)
        return apply_softcap(apply_scale(logits, scale), softcap)

    def finalize_decoder(self, logits: Tensor) -> Decoder:
        self._check_weights_used()
        return Decoder(
            Graph.of(logits.named("logits"), *self._extra_outputs, writes=self._writes),
            to_int(logits.ne[0]),
            self.hparams.get_size("context_length"),
            tuple(self._masks),
            tuple(sorted(self.cache_variant)),
            self._draft_head,
        )

    def _select_logits_rows(self, x: Tensor) -> Tensor:
        if self._logits_indices is None:
            return x
        return ggml.get_rows(ggml.reshape(x, x.ne[0], N_ROWS), self._logits_indices)

    def _locate_output_tensor(self, name: str) -> tuple[Weights, str]:
        """Return the weights that have the final norm or the output matrix `name`, and its name in them."""
        return self.weights, name

    def _check_weights_used(self) -> None:
        draft_layers = range(self.n_layers, self.hparams.get_size("block_count"))  # for multi-token prediction
        self.weights.check_all_used(draft_layers)
