"""Builds a decoder for GenAI that is correct both with its explicit masks and after the paged attention rewrite."""

import logging
from collections.abc import Sequence
from contextlib import suppress

import openvino as ov

from op_table.emit import cumulative_sum, reduce, where
from op_table.value import Value, constant, node
from ov_frontend.models.builder import Decoder
from ov_frontend.models.encoder import ATTENTION_MASK
from ov_frontend.models.inputs import N_KV, N_TOKENS, CausalMask
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.translate.masks import build_causal_mask, to_additive_mask
from ov_frontend.translate.signatures.paged import can_page_attention, read_paged_windows
from ov_frontend.translate.signatures.stateful import create_stateful_model

log = logging.getLogger(__name__)


def build_language_model(decoder: Decoder, compiler: Compiler) -> tuple[ov.Model, bool]:
    """Return the model, and whether it supports paged attention.

    The rewrite drops the masks. If that would change the results, the model is built so that the rewrite fails.
    """
    graph = compiler.scale_activations(compiler.optimize_graph(decoder.graph))
    model = create_stateful_model(compiler.create_converter(), graph, decoder.masks, _build_rewritable_mask)
    is_pageable = can_page_attention(decoder) and not any(mask.alibi for mask in decoder.masks)
    if is_pageable and _has_matching_paged_windows(model, decoder.masks):
        return model, True
    log.warning("paged attention would change this model's results, so GenAI will run it without continuous batching")
    _prevent_paging(model)
    return model, False


def _has_matching_paged_windows(model: ov.Model, masks: Sequence[CausalMask]) -> bool:
    with suppress(RuntimeError):
        return read_paged_windows(model) == [mask.window for mask in masks]
    return False


def _build_rewritable_mask(mask: CausalMask, queries: Value, keys: Value, attention_mask: Value) -> Value:
    """Build `mask`, expressing a sliding window as the node pattern from which the rewrite reads its length."""
    if mask.chunk:  # chunks are counted from the sequence's first token, after any left padding
        positions = cumulative_sum(attention_mask.astype("i32"), 1) - 1
        chunk_starts = positions[:, N_KV - N_TOKENS :] // mask.chunk * mask.chunk
        is_in_chunk = (positions[:, None] >= chunk_starts[:, :, None])[:, None]
        return to_additive_mask(is_in_chunk & (keys <= queries[:, None]) & attention_mask[:, None, None])
    if mask.alibi or not mask.window:
        return build_causal_mask(mask, queries, keys, attention_mask)
    shape = (attention_mask.shape[0], 1, queries.size, keys.size)
    query_positions = queries[None, None, :, None]

    def emit_and(a: Value, b: Value) -> Value:
        return node("BitwiseAnd", a, b, shape=shape, auto_broadcast="numpy")

    window_start = query_positions + -mask.window
    is_in_window = keys > window_start
    true_constant = constant(True, "boolean")
    visible = emit_and(
        emit_and(true_constant, emit_and(emit_and(true_constant, is_in_window), keys <= query_positions)),
        attention_mask[:, None, None],
    )
    return to_additive_mask(node("Broadcast", visible, constant([1] * 4), shape=shape, mode="bidirectional"))


def _prevent_paging(model: ov.Model) -> None:
    """Make the paged attention rewrite fail, by adding a zero that depends on `attention_mask` to the logits.

    The rewrite removes that input, and fails if any node outside attention reads it.
    """
    attention_mask = Value(model.input(ATTENTION_MASK), (1, 1))
    (port,) = model.get_results()[0].inputs()
    logits = port.get_source_output()
    names = logits.get_names()
    logits.get_tensor().set_names(set())
    zero = where(reduce("Max", attention_mask, 0, 1) < 0, 1.0, 0.0)
    new_logits = (Value(logits, (1, 1, 1)) + zero).output
    new_logits.get_tensor().set_names(names)
    port.replace_source_output(new_logits)
    model.validate_nodes_and_infer_types()
