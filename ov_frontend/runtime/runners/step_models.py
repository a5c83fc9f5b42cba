"""Supplies the compiled models of a stateless runner."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

from ov_frontend.models.inputs import DEFAULT_VARIANT, DecoderVariant
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.device_weights import DeviceWeights
from ov_frontend.runtime.backend.infer_request import InferRequest
from ov_frontend.runtime.backend.precision import ACTIVATION_SCALE, increase_activation_scale
from ov_frontend.runtime.backend.segmented_request import SegmentCompiler
from ov_frontend.runtime.backend.shape_buckets import DecoderBuckets, TokenLimits, select_dynamic_shape
from ov_frontend.runtime.runners.base import RunnerInfo
from ov_frontend.runtime.runners.prepared_decoder import DecoderVariants
from ov_frontend.translate.segments import Segmenter
from ov_frontend.translate.signatures.stateless import StepShape, create_stateless_models, get_kv_row_shapes
from ov_frontend.translate.step_plan import StepPlanner


@dataclass(frozen=True)
class StatelessLayout:
    """What a runner needs to know about a decoder before it has a compiled model."""

    info: RunnerInfo
    kv_row_shapes: dict[str, list[int]]  # [heads, head size], by the name of each key or value tensor
    kv_type: str
    state_sizes: dict[str, int]  # the element count of each recurrent state
    uses_buckets: bool  # whether token counts are static
    copied_bytes: int = 0  # of the constants that each further shape copies


class StepModels(Protocol):
    layout: StatelessLayout

    def select_shape(self, n_tokens: int, n_past: int, n_logits: int) -> StepShape: ...

    def list_initial_shapes(self) -> list[StepShape]:
        """Return the shapes to compile at load. With segments, they are all that generation can reach."""

    def compile_request(self, shape: StepShape | None, variant: DecoderVariant) -> InferRequest:
        """`shape` is None for a dynamic model, and has 0 rows if only the cache length is dynamic."""

    def increase_activation_scale(self) -> int | None:
        """Use a larger scale in later compilations and return it, or return None if there is none."""


def list_resized_caches(step_models: StepModels) -> list[str]:
    """Return the names of the KV caches, or none if all the shapes have the same row count."""
    row_counts = {shape.n_rows for shape in step_models.list_initial_shapes()}
    return list(step_models.layout.kv_row_shapes) if len(row_counts) > 1 else []


class ConvertedModels:
    """Converts a builder's graphs. With static shapes, a step is split into segments that equal layers share.

    A recurrent model on a GPU has static token counts and a dynamic cache, since only then are its scans free of loops.
    """

    def __init__(self, decoders: DecoderVariants, compiler: Compiler, limits: TokenLimits) -> None:
        decoder = decoders[DEFAULT_VARIANT]
        self._decoders = decoders
        self._compiler = compiler
        self._activation_scale = ACTIVATION_SCALE
        self._buckets = DecoderBuckets(limits, bool(decoder.masks)) if decoder.uses_buckets else None
        # A node hook identifies each node's operations by name, which layers that share a model cannot have.
        self._is_segmented = compiler.device.static and not compiler.create_node_hook
        self._weights = DeviceWeights(compiler)
        self._segmenter = Segmenter()
        self.layout = StatelessLayout(
            decoder.describe_runner(supports_batching=False),
            get_kv_row_shapes(decoder.graph),
            compiler.device.target.cache_type,
            decoder.state_sizes,
            decoder.uses_buckets,
            0 if self._is_segmented or compiler.device.takes_weights_as_inputs else decoder.weight_bytes.constants,
        )
        self._segment_compiler = SegmentCompiler(
            compiler, self._segmenter.weights.get_tensor, decoder.properties, list_resized_caches(self)
        )

    def select_shape(self, n_tokens: int, n_past: int, n_logits: int) -> StepShape:
        select_shape = self._buckets.select_shape if self._buckets else select_dynamic_shape
        return select_shape(n_tokens, n_past, n_logits)

    def list_initial_shapes(self) -> list[StepShape]:
        if self._buckets and self._is_segmented:
            return self._buckets.list_shapes()
        return [self.select_shape(n_tokens, 0, 1) for n_tokens in (2, 1)]

    def compile_request(self, shape: StepShape | None, variant: DecoderVariant) -> InferRequest:
        decoder = self._decoders[variant]
        scale_activations = partial(self._compiler.scale_activations, activation_scale=self._activation_scale)
        if shape and self._is_segmented:
            planner = StepPlanner(decoder.converter, self._segmenter, scale_activations)
            return self._segment_compiler.create_request(planner.create_plan(decoder.graph, decoder.masks, shape))
        graph = self._compiler.fuse_kernels(decoder.graph)
        graph = scale_activations(shape.bind_graph(graph) if shape else graph)
        host_model, model = create_stateless_models(decoder.converter, graph, decoder.masks)
        return self._weights.create_request(model, decoder.properties, host_model)

    def increase_activation_scale(self) -> int | None:
        larger_scale = increase_activation_scale(self._compiler.device, self._activation_scale)
        self._activation_scale = larger_scale or self._activation_scale
        return larger_scale
