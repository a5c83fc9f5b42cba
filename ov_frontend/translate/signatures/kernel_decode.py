"""A decoder for steps in which every token needs logits. Its attention runs in the JIT-compiled kernels."""

import openvino as ov

from op_table.ggml.graph import Graph
from op_table.value import arange, use_symbol_resolver
from ov_frontend.models.inputs import INPUT_IDS, LOGITS_INDICES, POSITION_IDS, SEQUENCE_INDICES
from ov_frontend.passes.paged_attention import CACHE_ROWS
from ov_frontend.translate.converter import Converter, get_named_inputs
from ov_frontend.translate.ports import Ports
from ov_frontend.translate.signatures.decoder import add_embedding_inputs, add_state_inputs, read_decoder_outputs


def create_kernel_decode_model(converter: Converter, graph: Graph) -> ov.Model:
    """The KV cache is not a port: the fused nodes of `graph` refer to it, as they do to the weights."""
    ports = Ports()
    leaves = get_named_inputs(graph)
    with use_symbol_resolver(ports.resolve_symbol):
        inputs = {
            name: ports.add_input(name, "i32", leaves[name].shape[2:] if name == CACHE_ROWS else [leaves[name].size])
            for name in (INPUT_IDS, POSITION_IDS, LOGITS_INDICES, CACHE_ROWS)
            if name in leaves
        }
        inputs |= add_state_inputs(ports, graph) | add_embedding_inputs(ports, leaves)
        if SEQUENCE_INDICES in leaves:
            inputs[SEQUENCE_INDICES] = arange(leaves[SEQUENCE_INDICES].size)
        return ports.build_model(read_decoder_outputs(graph, converter.emit_builder_graph(graph, ports, inputs)))
