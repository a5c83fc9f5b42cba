"""The precision policy: the types in which each type of model holds its weights, activations and caches."""

from typing import Any, NamedTuple

import openvino as ov

from op_table.ggml import to_int
from op_table.ggml.graph import Graph
from op_table.ggml.tensor import Tensor
from op_table.ggml.types import Q8_WIDE, get_type
from op_table.kernels.instruction_sets import InstructionSet, detect_instruction_set
from op_table.kernels.selection import select_format
from op_table.target import WeightLayout
from ov_frontend.models.encoder import CLASSIFIER_LOGITS
from ov_frontend.passes.retyped_matrices import dequantize_matrices, quantize_matrices
from ov_frontend.runtime.backend.cache_quantization import select_cache_properties
from ov_frontend.runtime.backend.device import Device, get_core

type Properties = dict[str, Any]

ACTIVATION_SCALE = 16  # activations of up to a million then fit in f16, and small ones keep their precision
_MAX_ACTIVATION_SCALE = ACTIVATION_SCALE**3
_MAX_UNPACKED_WEIGHT_COUNT = 500e6

_COMPUTE_TYPE = "INFERENCE_PRECISION_HINT"
_GROUP_SIZE = "DYNAMIC_QUANTIZATION_GROUP_SIZE"  # of 8-bit activations; 0 disables their quantization
_CACHE_TYPE = "KV_CACHE_PRECISION"
_DEFAULT_PROPERTIES = {
    _GROUP_SIZE: 32,
    _CACHE_TYPE: "f16",
    "GPU_ENABLE_SDPA_OPTIMIZATION": False,  # untested with these models; see docs/devices.md
}
_EXACT_PROPERTIES = {_COMPUTE_TYPE: "f32", _GROUP_SIZE: 0, _CACHE_TYPE: "f32"}


class PrecisionPlan(NamedTuple):
    graph: Graph  # its matrices may have other types than the file's
    properties: Properties


def merge_properties(device: Device, model_properties: Properties) -> Properties:
    """Return the properties to compile with. The user's override those of "exact", which override the model's."""
    properties = _DEFAULT_PROPERTIES | model_properties | (_EXACT_PROPERTIES if device.target.exact else {})
    if device.device_type == "CPU" and device.target.weight_layout is WeightLayout.ROW_SCALES:
        properties |= {_COMPUTE_TYPE: "f32", _GROUP_SIZE: 0}  # an NPU's activations have more bits than bf16 or i8
    if device.device_type == "NPU":  # it lists the property, but accepts only f16
        properties.pop(_COMPUTE_TYPE, None)
    return device.resolve_properties(properties)


def get_compute_type(device: Device) -> str:
    """Return the float type that `device` computes in by default: "f32", "f16" or "bf16"."""
    if _COMPUTE_TYPE in device.config:
        compute_type = device.config[_COMPUTE_TYPE]
    elif device.target.exact or _COMPUTE_TYPE not in get_core().get_property(device.name, "SUPPORTED_PROPERTIES"):
        compute_type = "f32"
    else:
        compute_type = get_core().get_property(device.name, _COMPUTE_TYPE)
    name = compute_type.get_type_name() if isinstance(compute_type, ov.Type) else compute_type
    return name if name in ("f16", "bf16") else "f32"


def uses_vnni(device: Device) -> bool:
    """OpenVINO does not report VNNI, but every CPU with bf16 has it."""
    return _is_quantizing_cpu(device) and "BF16" in get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def select_instruction_set(device: Device) -> InstructionSet | None:
    """Return the instruction set for the JIT-compiled kernels, or None if the user's options exclude them.

    They quantize f32 activations in groups of 32, so they cannot follow a `config` that sets either of those.
    """
    is_configured = _COMPUTE_TYPE in device.config or _GROUP_SIZE in device.config
    is_allowed = device.kernels == "auto" and _is_quantizing_cpu(device) and not device.static and not is_configured
    return detect_instruction_set() if is_allowed else None


def increase_activation_scale(device: Device, activation_scale: int) -> int | None:
    """Return the scale to recompile with after an f16 overflow, or None if there is no larger one."""
    can_increase = device.device_type != "CPU" and activation_scale < _MAX_ACTIVATION_SCALE
    return activation_scale * ACTIVATION_SCALE if can_increase else None


def select_kernel_properties(device: Device, model: ov.Model) -> Properties:
    """In bf16, the CPU plugin's generated attention kernel gives wrong results for one query with static shapes."""
    if device.device_type != "CPU":
        return {}
    attention = (node for node in model.get_ops() if node.get_type_name() == "ScaledDotProductAttention")
    shapes = (node.input(0).get_partial_shape() for node in attention)
    has_single_query = any(shape.is_static and shape.to_shape()[-2] == 1 for shape in shapes)
    return {"SNIPPETS_MODE": "DISABLE"} if has_single_query else {}


def select_decoder_properties(device: Device, graph: Graph, is_recurrent: bool) -> Properties:
    # In 16 bits, a recurrent state accumulates rounding error from token to token. On weights of 8 bits or more, bf16
    # adds more error than ggml has. The JIT-compiled kernels take and return f32.
    is_fine_on_cpu = device.device_type == "CPU" and _has_byte_per_weight(graph)
    needs_f32 = is_recurrent or is_fine_on_cpu or device.target.instruction_set is not None
    return select_cache_properties(device, graph) | ({_COMPUTE_TYPE: "f32"} if needs_f32 else {})


def select_llama_cpp_properties(device: Device, graph: Graph, is_recurrent: bool) -> Properties:
    """16 bits would round a position or an index, and llama.cpp's graphs have no guard against f16 overflow."""
    if device.device_type != "CPU" or any(map(_holds_integers_in_floats, graph.nodes)):
        return {_COMPUTE_TYPE: "f32"}
    return select_decoder_properties(device, graph, is_recurrent)


def select_graph_properties(device: Device) -> Properties:
    """An arbitrary graph may hold indices or counts in floats, which the CPU's default of bf16 would round."""
    return {_COMPUTE_TYPE: "f32"} if device.name == "CPU" else {}


def select_export_options(device: Device, quantizes_activations: bool) -> dict[str, str]:
    """Return the runtime options to store in an export. Without them, the plugins keep the KV cache in 8 bits."""
    group_size = _DEFAULT_PROPERTIES[_GROUP_SIZE] if quantizes_activations and not device.target.exact else 0
    return {_CACHE_TYPE: device.target.cache_type, _GROUP_SIZE: str(group_size)}


def plan_encoder_precision(device: Device, graph: Graph) -> PrecisionPlan:
    properties: Properties = {_GROUP_SIZE: 0}  # with 8-bit activations, MiniLM's cosine similarity falls below 0.999
    if device.device_type == "CPU":
        weight_count = sum(to_int(leaf.size) for leaf in graph.leaves if leaf.role == "weight")
        if graph.outputs[0].name == CLASSIFIER_LOGITS:  # in bf16, scores near 10 have a resolution of 0.06
            properties[_COMPUTE_TYPE] = "f32"
        elif get_compute_type(device) == "bf16" and weight_count < _MAX_UNPACKED_WEIGHT_COUNT:
            graph = dequantize_matrices(graph)
    return PrecisionPlan(graph, properties)


def plan_whisper_precision(device: Device, graph: Graph, part: str) -> PrecisionPlan:
    """`part` is "encoder", "cross", "decoder" or "alignment"."""
    if should_use_whisper_kernels(device, graph, part):
        return PrecisionPlan(quantize_matrices(graph, get_type("q8_0")), {})
    # The encoder and the cross-attention projections take a full window, where 8 bits are faster only with VNNI.
    if _is_quantizing_cpu(device) if part == "decoder" else part != "alignment" and uses_vnni(device):
        graph = quantize_matrices(graph)
    has_wide_blocks = any(leaf.type == Q8_WIDE for leaf in graph.leaves)
    return PrecisionPlan(graph, {_GROUP_SIZE: Q8_WIDE.block_size} if has_wide_blocks else {})


def should_use_whisper_kernels(device: Device, graph: Graph, part: str) -> bool:
    """For a full window, the plugin is as fast with 8-bit weights, and may be faster with VNNI."""
    isa = _select_f32_instruction_set(device)
    return isa is not None and (part == "decoder" or (not isa.has_vnni and _has_sub_byte_kernels(graph, isa)))


def should_use_t5_kernels(device: Device, graph: Graph) -> bool:
    """In Flan-T5, 8-bit activations add four times the error of 8-bit weights, and a sixth of that of 4-bit ones."""
    return _has_sub_byte_kernels(graph, _select_f32_instruction_set(device))


def _has_sub_byte_kernels(graph: Graph, isa: InstructionSet | None) -> bool:
    """Return whether a kernel applies to a matrix of less than 8 bits per weight."""
    types = (weight_format.type for node in graph.nodes if (weight_format := select_format(node, isa)))
    return any(type_.block_bytes < type_.block_size for type_ in types)


def _select_f32_instruction_set(device: Device) -> InstructionSet | None:
    """The kernels need inference in f32. Where the default is bf16, that would double a cross-attention cache."""
    return select_instruction_set(device) if get_compute_type(device) == "f32" else None


def _is_quantizing_cpu(device: Device) -> bool:
    return device.device_type == "CPU" and not device.target.exact


def _has_byte_per_weight(graph: Graph) -> bool:
    return sum(to_int(leaf.nbytes - leaf.size) for leaf in graph.leaves if leaf.role == "weight") >= 0


def _holds_integers_in_floats(node: Tensor) -> bool:
    is_cast = node.op == "CPY" and any(source and source.type.is_integer != node.type.is_integer for source in node.src)
    return is_cast or node.op in ("ARANGE", "CUMSUM")
