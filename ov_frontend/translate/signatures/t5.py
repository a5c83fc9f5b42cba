"""T5's decoder, with its caches as inputs."""

import openvino as ov

from op_table.emit import concat
from op_table.ggml.graph import Graph
from op_table.value import arange, use_symbol_resolver
from ov_frontend.models.architectures.t5 import PAST_MASK, RELATIVE_POSITIONS, SOURCE_MASK
from ov_frontend.models.inputs import INPUT_IDS, POSITION_IDS
from ov_frontend.translate.converter import Converter, get_named_inputs
from ov_frontend.translate.masks import to_additive_mask
from ov_frontend.translate.ports import Ports
from ov_frontend.translate.signatures.encoder import emit_distance_indices

ENCODER_ATTENTION_MASK = "encoder_attention_mask"


def create_t5_decoder_model(converter: Converter, graph: Graph) -> ov.Model:
    """The model takes one token of each sequence, and attends to the self-attention rows before its position."""
    ports = Ports()
    leaves = get_named_inputs(graph)
    n_seqs = leaves[INPUT_IDS].size
    n_past = leaves[PAST_MASK].ne[0] - 1
    with use_symbol_resolver(ports.resolve_symbol):
        inputs = {INPUT_IDS: ports.add_input(INPUT_IDS, "i64", [n_seqs, 1]).astype("i32")}
        positions = ports.add_input(POSITION_IDS, "i64", [n_seqs, 1]).astype("i32")
        encoder_mask = ports.add_input(ENCODER_ATTENTION_MASK, "i64", [n_seqs, leaves[SOURCE_MASK].ne[0]])
        inputs[SOURCE_MASK] = to_additive_mask(encoder_mask > 0)
        caches = [leaf for name, leaf in leaves.items() if name.startswith(("self.", "cross."))]
        inputs |= {cache.name: ports.add_input(cache.name, cache.type.name, cache.shape) for cache in caches}
        inputs[PAST_MASK] = to_additive_mask(concat([arange(n_past) - positions, positions * 0 - 1]) < 0)
        inputs[RELATIVE_POSITIONS] = concat(
            [emit_distance_indices(keys, positions) for keys in (arange(n_past), positions)]
        )
        read_value = converter.emit_builder_graph(graph, ports, inputs)
        logits, *new_rows = graph.outputs
        outputs = {"logits": read_value(logits).reshape(*logits.shape[1:])}
        return ports.build_model(outputs | {row.name: read_value(row).reshape(*row.shape) for row in new_rows})
