"""Writes the GGUF file that a `Plan` describes."""

__lazy_modules__ = ["gguf"]

import math
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np

from op_table.ggml.types import F16, F32, Type, get_type
from ov_frontend.formats.checkpoint.conversion import convert_tensors, select_tensors
from ov_frontend.formats.checkpoint.plan import Plan, TensorMapping
from ov_frontend.formats.checkpoint.safetensors import CheckpointTensor

_ALIGNMENT = 32


def write_gguf(path: Path, name: str, plan: Plan, weights: dict[str, CheckpointTensor], quant: str) -> None:
    weights = {plan.normalize_name(source): weight for source, weight in weights.items()}
    tensors = select_tensors(name, plan, weights)
    types = {tensor: _select_type(tensor, get_type(quant)) for tensor in tensors}
    layout = [(key, values.shape, F32) for key, values in plan.computed_tensors.items()]
    layout += [(tensor.name, tensor.shape, type_) for tensor, type_ in types.items()]
    _write_header(path, name, plan, quant, layout)
    with path.open("ab") as file:

        def write_padding() -> None:
            file.write(bytes(-file.tell() % _ALIGNMENT))

        write_padding()
        for values in plan.computed_tensors.values():
            file.write(values.data)
            write_padding()
        for _, chunks in convert_tensors(name, types, weights):
            file.writelines(chunks)
            write_padding()


def _select_type(tensor: TensorMapping, requested_type: Type) -> Type:
    if len(tensor.shape) == 1 or tensor.keep_f32:
        return F32
    if tensor.shape[-1] % requested_type.block_size:
        return F16
    return get_type("q8_0") if tensor.keep_8_bit and requested_type.is_quantized else requested_type


def _write_header(
    path: Path, name: str, plan: Plan, quant: str, layout: list[tuple[str, tuple[int, ...], Type]]
) -> None:
    with closing(gguf.GGUFWriter(path, plan.architecture)) as writer:
        writer.add_type("model")
        writer.add_name(name.encode(errors="replace").decode())  # a directory name need not be valid Unicode
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quant}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in plan.metadata.items():
            if isinstance(value, bytes):
                writer.add_array(key, value)
                continue
            value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            item_type = gguf.GGUFValueType.get_type(value[0]) if isinstance(value, list) else None
            writer.add_key_value(key, value, value_type, item_type)
        for key, shape, type_ in layout:
            size = type_.count_bytes(math.prod(shape))
            writer.add_tensor_info(key, shape, np.dtype("f4"), size, gguf.GGMLQuantizationType(type_.id))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
