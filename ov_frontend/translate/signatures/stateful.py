"""A decoder whose KV cache is OpenVINO state, as OpenVINO GenAI and Model Server expect."""

from collections.abc import Callable, Sequence

import openvino as ov

from op_table.ggml.graph import Graph
from op_table.value import Value, arange, use_symbol_resolver
from ov_frontend.models.encoder import ATTENTION_MASK
from ov_frontend.models.inputs import (
    INPUT_IDS,
    LOGITS_INDICES,
    N_KV,
    N_ROWS,
    N_SEQS,
    POSITION_IDS,
    SEQUENCE_INDICES,
    CausalMask,
)
from ov_frontend.translate.converter import Converter, get_named_inputs
from ov_frontend.translate.masks import build_causal_mask
from ov_frontend.translate.ports import Ports
from ov_frontend.translate.signatures.decoder import add_embedding_inputs, add_state_inputs, read_decoder_outputs


def create_stateful_model(
    converter: Converter,
    graph: Graph,
    masks: Sequence[CausalMask],
    emit_mask: Callable[[CausalMask, Value, Value, Value], Value] = build_causal_mask,
) -> ov.Model:
    """A recurrent state is an input and an output, and not OpenVINO state."""
    ports = Ports()
    leaves = get_named_inputs(graph)
    n_seqs, n_new = batch_shape = leaves[INPUT_IDS].shape[2:]
    with use_symbol_resolver(ports.resolve_symbol):
        inputs = {INPUT_IDS: ports.add_input(INPUT_IDS, "i64", batch_shape).astype("i32")}
        if masks:
            attention_mask = ports.add_input(ATTENTION_MASK, "i64", [n_seqs, N_KV])
            inputs[POSITION_IDS] = ports.add_input(POSITION_IDS, "i64", batch_shape).astype("i32")
        inputs |= add_state_inputs(ports, graph) | add_embedding_inputs(ports, leaves)
        if n_rows := ports.find_dimension(N_ROWS):
            # Derived from shapes and not from scalar inputs, so that the plugin can still infer the adjacent sizes.
            sequence_count = ports.find_dimension(N_SEQS) or n_rows
            ports.symbol_values |= {"n_seqs": sequence_count, "n_tokens": n_rows // sequence_count}
        if LOGITS_INDICES in leaves:
            inputs[LOGITS_INDICES] = ports.add_input(LOGITS_INDICES, "i32", leaves[LOGITS_INDICES].ne[:1])
        if SEQUENCE_INDICES in leaves:
            inputs[SEQUENCE_INDICES] = arange(leaves[SEQUENCE_INDICES].size)
        for mask in dict.fromkeys(masks):
            inputs[mask.name] = emit_mask(mask, arange(n_new) + (N_KV - n_new), arange(N_KV), attention_mask > 0)
        return ports.build_model(read_decoder_outputs(graph, converter.emit_builder_graph(graph, ports, inputs)))
