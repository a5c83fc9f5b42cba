"""Writes small GGUF files for tests, with the `gguf` package as an independent writer."""

import gguf
import numpy as np


def write_gguf(path, metadata, tensors=None, **writer_options):
    """Write a GGUF file and return `path`. `tensors` maps a name to an array, or to (array, ggml type name)."""
    metadata = dict(metadata)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"), **writer_options)
    if "general.alignment" in metadata:
        writer.add_custom_alignment(metadata.pop("general.alignment"))
    for key, value in metadata.items():
        if isinstance(value, list):
            writer.add_array(key, value)
        elif type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        values, type_name = tensor if isinstance(tensor, tuple) else (tensor, "f32")
        type_ = gguf.GGMLQuantizationType[type_name.upper()]
        writer.add_tensor(name, gguf.quantize(np.asarray(values, "f4"), type_), raw_dtype=type_)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
