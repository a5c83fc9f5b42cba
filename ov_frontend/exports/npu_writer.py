"""Writes a decoder's NPU export: its segments, the plan of each step, its weights and its tokenizer."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import openvino as ov

from ov_frontend import models
from ov_frontend.exports.static import convert_whole_steps, save_models, write_weights
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.formats.npu_export import FORMAT_VERSION, MANIFEST_NAME, METADATA_NAME
from ov_frontend.models.builder import BatchLayout
from ov_frontend.progress import create_progress_bar
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.npu_properties import get_npu_properties
from ov_frontend.runtime.backend.shape_buckets import DecoderBuckets, resolve_token_limits
from ov_frontend.runtime.cache.serialization import compute_model_identity
from ov_frontend.runtime.runners.prepared_decoder import count_token_weight_bytes
from ov_frontend.translate.segments import Call, Segment, Segmenter
from ov_frontend.translate.signatures.stateless import get_kv_cache_names
from ov_frontend.translate.step_plan import StepPlanner


def write_npu_export(
    file: GGUFFile, compiler: Compiler, directory: Path, context: int | None, chunk: int | None
) -> None:
    limits = resolve_token_limits(models.read_trained_context(file), True, context, chunk)
    decoder = models.build_decoder(file, BatchLayout.PADDED, limits.context)
    graph = compiler.optimize_graph(decoder.graph)
    buckets = DecoderBuckets(limits, bool(decoder.masks))
    planner = StepPlanner(compiler.create_converter(), Segmenter(), compiler.scale_activations)
    whole_steps = convert_whole_steps(graph, decoder.masks, buckets, compiler, planner.converter)
    save_models(whole_steps, planner.segmenter.weights, directory)  # for programs that run a step as one model
    saver = _SegmentSaver(directory)
    shapes = dict.fromkeys([*buckets.list_shapes(), buckets.select_shape(2, limits.context, n_logits=2)])
    steps: dict[object, dict[str, Any]] = {}
    with create_progress_bar("Exporting shapes", len(shapes), unit="shape") as bar:
        for shape in shapes:
            host_call, calls = planner.create_plan(graph, decoder.masks, shape)
            steps[shape] = shape._asdict() | {
                "prelude": host_call and saver.save_call(host_call, "prelude"),
                "calls": [saver.save_call(call, "segment") for call in calls],
            }
            bar.update()
    write_weights(planner.segmenter.weights, directory)
    (directory / METADATA_NAME).write_text(json.dumps(file.metadata), encoding="utf-8")
    manifest = {
        "format": FORMAT_VERSION,
        "properties": get_npu_properties(),
        **{name: _count_models(steps[shape]["calls"]) for name, shape in buckets.largest_shapes.items()},
        **limits._asdict(),
        "fingerprint": compute_model_identity(file, decoder.cache_variant).fingerprint,
        "token_weight_bytes": count_token_weight_bytes(decoder.graph),
        "kv_caches": list(get_kv_cache_names(graph).values()),
        "states": [tensor.name for tensor in graph.outputs if tensor.cache == "slots"],
        "files": {path.name: path.stat().st_size for path in sorted(directory.iterdir())},
        "steps": list(steps.values()),
    }
    (directory / MANIFEST_NAME).write_text(json.dumps(manifest), encoding="utf-8")


class _SegmentSaver:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._file_names: dict[Segment, str] = {}
        self._file_counts = Counter[str]()

    def save_call(self, call: Call, prefix: str) -> dict[str, Any]:
        """Save the call's model, unless an earlier call has it, and return the call's entry in the manifest."""
        if call.segment not in self._file_names:
            name = self._file_names[call.segment] = f"{prefix}.{self._file_counts[prefix]}.xml"
            self._file_counts[prefix] += 1
            ov.save_model(call.segment.model, self._directory / name, compress_to_fp16=False)
        return {"model": self._file_names[call.segment], "inputs": call.inputs, "outputs": call.outputs}


def _count_models(calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"model": name, "count": count} for name, count in Counter(call["model"] for call in calls).items()]
