"""Reads the models and weights of an NPU export, and checks them against its manifest."""

import json
import math
import mmap
from typing import NamedTuple

import numpy as np
import openvino as ov

from op_table.errors import FormatError
from ov_frontend.formats.npu_export import WEIGHT_INDEX_NAME, WEIGHTS_NAME, CallEntry, Manifest, get_integer
from ov_frontend.formats.reading import map_file, translate_parse_errors
from ov_frontend.runtime.backend.device import get_core
from ov_frontend.translate.segments import Call, Segment
from ov_frontend.translate.signatures.stateless import StepShape
from ov_frontend.translate.step_plan import StepPlan


class TensorType(NamedTuple):
    element_type: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, value: ov.Tensor | ov.Output) -> TensorType:
        return cls(value.element_type.get_type_name(), tuple(value.shape))


def map_weights(manifest: Manifest) -> dict[str, ov.Tensor]:
    """Return each weight as a view of the mapped file. Only these Python objects keep the file mapped."""
    weights = {}
    with translate_parse_errors(manifest.get_path(WEIGHT_INDEX_NAME)):
        # OpenVINO shares only writable arrays.
        memory = np.frombuffer(map_file(manifest.get_path(WEIGHTS_NAME), mmap.ACCESS_COPY), "u1")
        for name, entry in json.loads(manifest.read_file(WEIGHT_INDEX_NAME)).items():
            element_type = getattr(ov.Type, entry["type"])
            if not (element_type.is_real() or element_type.is_integral()):
                raise ValueError(f"{name} has the type {entry['type']}")
            shape = [get_integer(entry["shape"], axis) for axis in range(len(entry["shape"]))]
            start = get_integer(entry, "offset", minimum=0)
            end = start + (math.prod(shape) * element_type.bitwidth + 7) // 8
            if end > len(memory):
                raise ValueError(f"{name} ends at byte {end:,}, after the end of {WEIGHTS_NAME}")
            weights[name] = ov.Tensor(memory[start:end], ov.Shape(shape), element_type)
    return weights


def read_plans(manifest: Manifest) -> dict[StepShape, StepPlan]:
    segments: dict[str, Segment] = {}

    def read_call(entry: CallEntry) -> Call:
        if entry.model not in segments:
            segments[entry.model] = Segment(_read_model(manifest, entry.model))
        return Call(segments[entry.model], entry.inputs, entry.outputs)

    return {
        StepShape(step.n_tokens, step.n_rows, step.n_outputs): StepPlan(
            read_call(step.prelude) if step.prelude else None, [read_call(entry) for entry in step.calls]
        )
        for step in manifest.steps
    }


def check_plan(plan: StepPlan, weights: dict[str, ov.Tensor], input_names: set[str]) -> dict[str, TensorType]:
    """Return the type of each tensor. Raise ValueError if a call reads an undefined tensor or one of another type."""
    types = {name: TensorType.of(tensor) for name, tensor in weights.items()}
    for segment, inputs, outputs in filter(None, [plan.host_call, *plan.calls]):
        if (len(inputs), len(outputs)) != (len(segment.model.inputs), len(segment.model.outputs)):
            raise ValueError("a call does not name one tensor for each port of its model")
        for name, port in zip(inputs, segment.model.inputs, strict=True):
            if name not in types and name not in input_names:
                raise ValueError(f"a call reads {name!r}, which is not a weight, an input or an earlier output")
            if types.setdefault(name, TensorType.of(port)) != TensorType.of(port):
                raise ValueError(f"{name!r} does not have the type and shape of the port that reads it")
        for name, port in zip(outputs, segment.model.outputs, strict=True):
            if name in types or name in input_names:
                raise ValueError(f"a call overwrites {name!r}")
            types[name] = TensorType.of(port)
    return types


def _read_model(manifest: Manifest, name: str) -> ov.Model:
    """OpenVINO receives bytes and no path, so it opens no other file."""
    xml = manifest.read_file(name)
    constants = manifest.read_file(name.removesuffix(".xml") + ".bin")
    try:
        model = get_core().read_model(xml, constants)
    except RuntimeError as error:
        raise FormatError(f"{manifest.get_path(name)} is corrupt: {str(error).strip().splitlines()[-1]}") from error
    if model.is_dynamic():
        raise FormatError(f"{manifest.get_path(name)} is corrupt: it has dynamic shapes")
    return model
