"""Rewrites a stateful model to paged attention, in which the caller owns the KV cache."""

from collections.abc import Sequence

import numpy as np
import openvino as ov
from openvino._offline_transformations import paged_attention_transformation
from openvino.passes import ConstantFolding, Manager

from op_table.ops.attention import compute_alibi_slopes
from op_table.value import constant
from ov_frontend.models.builder import Decoder
from ov_frontend.models.inputs import CausalMask

# Input indices of PagedAttentionExtension.
_QUERIES = 0
_CACHES = 3, 4
_WINDOW = 10
_SLOPES = 11
_SINKS = 20

# The first dimension of each input for one token of one sequence, where it is not 1. -1 is dynamic.
_ONE_SEQUENCE_SIZES = {
    "subsequence_begins": 2,
    "block_indices_begins": 2,
    "block_indices": -1,
    "key_cache": -1,
    "value_cache": -1,
}


def can_page_attention(decoder: Decoder) -> bool:
    """Return whether paged attention can express every attention layer of `decoder`."""
    attention = [node for node in decoder.graph.nodes if node.op == "FLASH_ATTN_EXT"]
    has_extra_terms = any(node.params.logit_softcap or any(node.src[4:]) for node in attention)
    return not has_extra_terms and not any(mask.chunk for mask in decoder.masks)


def page_attention(model: ov.Model, masks: Sequence[CausalMask]) -> list[str]:
    """Rewrite `model` in place, and return the names of each layer's key cache and value cache.

    The transformation drops the masks, so their windows, slopes and sinks are restored.
    """
    nodes = _apply_transformation(model)
    if len(nodes) != len(masks):
        raise RuntimeError(f"OpenVINO paged {len(nodes)} of {len(masks)} attention layers")
    for node, mask in zip(nodes, masks, strict=True):
        inputs = {_WINDOW: constant(mask.window)}
        if mask.alibi:
            n_heads = node.input(_QUERIES).get_partial_shape()[1].get_length() // node.rt_info["k_head_size"].get()
            inputs[_SLOPES] = constant(compute_alibi_slopes(n_heads, mask.alibi), "f32")
        if mask.sinks:
            inputs[_SINKS] = constant(np.reshape(mask.sinks, (1, -1, 1, 1)), "f32")
        for index, value in inputs.items():
            node.input(index).replace_source_output(value.output)
    return [node.input_value(index).any_name for node in nodes for index in _CACHES]


def reshape_to_one_sequence(model: ov.Model) -> None:
    """Give a paged model of one token static shapes, in place, so that the plugin infers none at run time."""
    shapes = {port.any_name: port.partial_shape for port in model.inputs if len(port.partial_shape)}
    for name, shape in shapes.items():
        shape[0] = _ONE_SEQUENCE_SIZES.get(name.partition(".")[0], 1)
    model.reshape(shapes)


def read_paged_windows(model: ov.Model) -> list[int]:
    """Return the sliding window that OpenVINO's transformation alone gives each attention layer."""
    paged = model.clone()
    windows = [ov.op.Result(node.input_value(_WINDOW)) for node in _apply_transformation(paged)]
    folded = ov.Model(windows, paged.get_parameters())
    manager = Manager()
    manager.register_pass(ConstantFolding())
    manager.run_passes(folded)
    return [result.input_value(0).get_node().data.item() for result in folded.get_results()]


def _apply_transformation(model: ov.Model) -> list[ov.Node]:
    """Return the new attention nodes. The transformation is a private API of OpenVINO, so this is its only call."""
    paged_attention_transformation(model)
    return [node for node in model.get_ordered_ops() if node.get_type_name() == "PagedAttentionExtension"]
