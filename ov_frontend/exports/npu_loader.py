"""Runs an NPU export as a `TextModel`, without its original file."""

import math
from typing import NoReturn

from op_table.errors import InputError, UnsupportedError
from ov_frontend.exports.npu_reader import TensorType, check_plan, map_weights, read_plans
from ov_frontend.formats.npu_export import Manifest
from ov_frontend.formats.reading import translate_parse_errors
from ov_frontend.model_file import ModelFile, ModelType
from ov_frontend.models.inputs import DecoderVariant
from ov_frontend.runtime.backend.compiler import UNPINNED, Compiler
from ov_frontend.runtime.backend.infer_request import InferRequest
from ov_frontend.runtime.backend.segmented_request import SegmentCompiler
from ov_frontend.runtime.backend.shape_buckets import TokenLimits
from ov_frontend.runtime.cache.serialization import ModelIdentity
from ov_frontend.runtime.runners.base import RunnerInfo
from ov_frontend.runtime.runners.stateless import StatelessRunner
from ov_frontend.runtime.runners.step_models import StatelessLayout, list_resized_caches
from ov_frontend.runtime.text_model_spec import TextModelSpec
from ov_frontend.runtime.validation import check_number
from ov_frontend.translate.signatures.stateless import STEP_INPUT_NAMES, StepShape


def create_export_spec(manifest: Manifest, compiler: Compiler, context: int | None, chunk: int | None) -> TextModelSpec:
    """`context` and `chunk` default to the export's, and may be smaller."""
    model_file = ModelFile(ModelType.DECODER, manifest.read_metadata(), [])
    limits = TokenLimits(
        _resolve_limit(manifest, "context", context, manifest.context),
        _resolve_limit(manifest, "chunk", chunk, manifest.chunk),
    )
    step_models = _ExportedModels(manifest, compiler, limits)

    def reject_pooling(_: bool) -> NoReturn:
        raise UnsupportedError(f"{model_file.path} is an NPU export, which only generates; load the original model")

    return TextModelSpec(
        model_file,
        step_models.layout.info.n_vocab,
        limits,
        lambda: StatelessRunner(step_models, compiler),
        reject_pooling,
        ModelIdentity(model_file.path.name, manifest.fingerprint),
    )


class _ExportedModels:
    """Implements `StepModels` with the plans in a manifest.

    The manifest's `properties` are for other programs. They are not applied, since a property can name any path.
    """

    def __init__(self, manifest: Manifest, compiler: Compiler, limits: TokenLimits) -> None:
        self._directory = manifest.path.parent
        self._limits = limits
        self._plans = read_plans(manifest)
        weights = map_weights(manifest)
        with translate_parse_errors(manifest.path):
            input_names = {*STEP_INPUT_NAMES, *manifest.kv_caches, *manifest.states}
            types, *_ = (check_plan(plan, weights, input_names) for plan in self._plans.values())
            self._needs_rows = bool(manifest.kv_caches)
            self._find_shape(min(limits), limits.context, min(limits))
            kv_types = [types[name] for name in manifest.kv_caches]
            self.layout = StatelessLayout(
                RunnerInfo(types["logits"].shape[-1], manifest.token_weight_bytes, False, bool(manifest.states)),
                {name: _get_row_shape(types[name]) for name in manifest.kv_caches},
                kv_types[0].element_type if kv_types else "f16",
                {name: math.prod(types[name].shape) for name in manifest.states},
                uses_buckets=True,
            )
        properties = dict(UNPINNED)
        if manifest.states or compiler.device.device_type == "CPU":  # see `select_decoder_properties`
            properties |= {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
        self._segment_compiler = SegmentCompiler(compiler, weights.__getitem__, properties, list_resized_caches(self))

    def select_shape(self, n_tokens: int, n_past: int, n_logits: int) -> StepShape:
        return self._find_shape(min(n_tokens, *self._limits), n_past + n_tokens, n_logits)

    def list_initial_shapes(self) -> list[StepShape]:
        max_rows = self._find_shape(1, self._limits.context, 1).n_rows
        return [shape for shape in self._plans if shape.n_outputs == 1 and shape.n_rows <= max_rows]

    def compile_request(self, shape: StepShape | None, variant: DecoderVariant) -> InferRequest:
        if any(variant):
            raise UnsupportedError(f"{self._directory} is an NPU export, without input embeddings or hidden states")
        assert shape
        return self._segment_compiler.create_request(self._plans[shape])

    def increase_activation_scale(self) -> None:
        """The scale is part of the exported models."""

    def _find_shape(self, n_tokens: int, n_rows: int, n_outputs: int) -> StepShape:
        """Return the smallest exported shape with at least these sizes."""
        required = StepShape(n_tokens, n_rows if self._needs_rows else 0, n_outputs)
        shapes = [
            shape
            for shape in self._plans
            if all(size >= minimum for size, minimum in zip(shape, required, strict=True))
        ]
        if not shapes:
            raise ValueError(f"it has no step for {n_tokens} tokens and {n_rows} rows")
        return min(shapes)


def _get_row_shape(cache: TensorType) -> list[int]:
    _, n_heads, _, head_size = cache.shape
    return [n_heads, head_size]


def _resolve_limit(manifest: Manifest, name: str, requested: int | None, exported: int) -> int:
    if requested is None:
        return exported
    check_number(name, requested, 1)
    if requested > exported:
        raise InputError(f"{manifest.path.parent} was exported with {name}={exported}, so {name} cannot be {requested}")
    return requested
