"""Chooses the shapes of each step. Sizes are rounded up to buckets, so that few models or kernels are compiled."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from op_table.ggml import to_int
from op_table.ggml.graph import Graph
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.models.architectures.whisper import Whisper
from ov_frontend.models.hyperparameters import Hyperparameters
from ov_frontend.runtime.validation import check_number
from ov_frontend.translate.signatures.stateless import StepShape

log = logging.getLogger(__name__)

_MAX_STATIC_CONTEXT = 4096
_STATIC_CHUNK = 128  # the NPU compiler takes twice as long for 256
_DYNAMIC_CHUNK = 512
_MAX_TOKEN_EXPERT_PAIRS = 1024
_MIN_STATIC_CACHE_ROWS = 512
_MIN_CACHE_GROWTH = 128
_CACHE_ROW_MULTIPLE = 32  # the CPU plugin prepares its kernels again for each new shape
_ENCODER_LENGTHS = (32, 128, 512, 2048)
_WHISPER_LENGTHS = (16, 1)  # a prompt runs as full chunks and then as single tokens, so it needs no padding
_LLAMA_CPP_LENGTHS = (1, 16, 64, 256)
_LLAMA_CPP_RECURRENT_LENGTHS = (1, 4, 16, 64, 256)  # a recurrent state cannot discard padding
MAX_LLAMA_CPP_LENGTH = _LLAMA_CPP_LENGTHS[-1]


class TokenLimits(NamedTuple):
    context: int  # the maximum number of tokens in a sequence
    chunk: int  # the maximum number of tokens in a step


def resolve_token_limits(trained_context: int, static: bool, context: int | None, chunk: int | None) -> TokenLimits:
    """Return the user's `context` and `chunk`, with a default for each that is None."""
    if context is None:
        context = min(trained_context, _MAX_STATIC_CONTEXT) if static else trained_context
    if chunk is None:
        chunk = _STATIC_CHUNK if static else _DYNAMIC_CHUNK
    check_number("context", context, 1)
    check_number("chunk", chunk, 1)
    return TokenLimits(context, chunk)


def resolve_encoder_context(file: GGUFFile, static: bool, context: int | None) -> int:
    trained_context = Hyperparameters(file).get_size("context_length")
    context = resolve_token_limits(trained_context, static, context, None).context
    if "position_embd.weight" not in file.tensors:  # with learned positions, the builder raises instead
        warn_if_context_exceeds(context, trained_context)
    return context


def warn_if_context_exceeds(context: int, trained_context: int) -> None:
    if context > trained_context:
        log.warning("the model was trained for a context of %d tokens, not %d", trained_context, context)


def limit_chunk_for_experts(graph: Graph, chunk: int) -> int:
    """The CPU plugin's routing time is quadratic in the number of token-expert pairs in a step."""
    experts_per_token = max((to_int(node.ne[1]) for node in graph.nodes if node.op == "MUL_MAT_ID"), default=1)
    return max(min(chunk, _MAX_TOKEN_EXPERT_PAIRS // experts_per_token), 1)


@dataclass(frozen=True)
class DecoderBuckets:
    """The static shapes of a decoder: one token or a chunk, and a cache of the context divided by a power of two."""

    limits: TokenLimits
    has_attention: bool

    def select_shape(self, n_tokens: int, n_past: int, n_logits: int = 1) -> StepShape:
        n_rows, chunk = self.limits
        padded_tokens = 1 if n_tokens == 1 else min(chunk, n_rows)
        while self.has_attention and n_rows // 2 >= max(n_past + n_tokens, _MIN_STATIC_CACHE_ROWS):
            n_rows //= 2
        return StepShape.with_aligned_cache(padded_tokens, n_rows, padded_tokens if n_logits > 1 else 1)

    def list_shapes(self) -> list[StepShape]:
        """Return every shape that a step with one row of logits can have, from the smallest cache to the largest."""
        context = self.limits.context
        lengths = (context >> shift for shift in reversed(range(context.bit_length())))
        shapes = (self.select_shape(n_tokens, length - n_tokens) for length in lengths for n_tokens in (2, 1))
        return list(dict.fromkeys(shapes))

    @property
    def largest_shapes(self) -> dict[str, StepShape]:
        """The two shapes that can run any step."""
        context = self.limits.context
        return {"prefill": self.select_shape(2, context), "decode": self.select_shape(1, context)}


def select_dynamic_shape(n_tokens: int, n_past: int, n_logits: int) -> StepShape:
    """Return the shape of a dynamic stateless step. Its cache has up to a quarter more rows than it uses."""
    growth = max(1 << (n_past + n_tokens).bit_length() >> 3, _MIN_CACHE_GROWTH)
    return StepShape(n_tokens, _round_up(n_past + n_tokens, growth), max(n_logits, 1))


def round_cache_rows(n_rows: int) -> int:
    return _round_up(n_rows, _CACHE_ROW_MULTIPLE)


def list_encoder_lengths(context: int) -> list[int]:
    return [*(length for length in _ENCODER_LENGTHS if length < context), context]


def bind_encoder_shape(graph: Graph, length: int) -> Graph:
    return graph.bind(n_seqs=1, n_tokens=length)


def bind_t5_decoder_shape(graph: Graph, context: int) -> Graph:
    return graph.bind(n_seqs=1, n_past=context, n_source=context)


def bind_whisper_decoder_shapes(whisper: Whisper) -> dict[int, Graph]:
    """Return the static decoder graphs, by their token count."""
    lengths = (length for length in _WHISPER_LENGTHS if length <= whisper.n_context)
    return {length: whisper.decoder.bind(n_tokens=length) for length in lengths}


def list_llama_cpp_lengths(chunk: int, is_recurrent: bool) -> list[int]:
    lengths = _LLAMA_CPP_RECURRENT_LENGTHS if is_recurrent else _LLAMA_CPP_LENGTHS
    return [length for length in lengths if length <= chunk]


def split_into_lengths(n_tokens: int, lengths: Sequence[int], max_padding: int = 0) -> Iterator[int]:
    """Yield the `lengths` of the calls that process `n_tokens`. The last may have up to `max_padding` extra tokens."""
    while n_tokens > 0:
        length = max(candidate for candidate in lengths if candidate <= n_tokens)
        padded = min((candidate for candidate in lengths if candidate >= n_tokens), default=None)
        if padded and padded - n_tokens <= max_padding and (length == 1 or 2 * n_tokens > padded):
            length = padded
        yield length
        n_tokens -= length


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
