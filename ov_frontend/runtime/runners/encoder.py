"""Runs a text encoder on padded batches."""

import numpy as np

from op_table.ggml import to_int
from op_table.ggml.blocks import Array
from op_table.ggml.graph import Graph
from ov_frontend.models.encoder import ATTENTION_MASK, TOKEN_TYPE_IDS
from ov_frontend.models.inputs import INPUT_IDS, POSITION_IDS
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.device_weights import DeviceWeights
from ov_frontend.runtime.backend.infer_request import InferRequest
from ov_frontend.runtime.backend.kernel_request import KernelRequest
from ov_frontend.runtime.backend.model_cache import ModelCache
from ov_frontend.runtime.backend.precision import plan_encoder_precision
from ov_frontend.runtime.backend.shape_buckets import bind_encoder_shape, list_encoder_lengths
from ov_frontend.runtime.cache.base import SequenceState
from ov_frontend.runtime.runners.step import ScheduledSequence, StepInput, StepOutput
from ov_frontend.translate.host_subgraph import split_host_subgraph
from ov_frontend.translate.signatures.encoder import create_encoder_model


class EncoderRunner:
    """A static device has one model for each length bucket, compiled on first use. Others have one dynamic model."""

    def __init__(self, graph: Graph, compiler: Compiler, context: int, uses_kernels: bool = False) -> None:
        self._compiler = compiler
        self._uses_kernels = uses_kernels
        self._graph, self._properties = plan_encoder_precision(compiler.device, graph)
        self._lengths = list_encoder_lengths(context) if compiler.device.static else []
        self._converter = compiler.create_converter()
        self._weights = DeviceWeights(compiler)
        self.models = ModelCache[int | None]()
        self.supports_batching = not compiler.device.static
        self.output_width = to_int(self._graph.outputs[0].ne[0])
        self.compute_outputs(StepInput([ScheduledSequence(SequenceState(), [0], 1)]))  # the first run repacks weights

    def run(self, step: StepInput) -> StepOutput:
        """Return the graph's only output as `logits`: one pooled vector or one row of scores for each sequence."""
        (rows,) = self.compute_outputs(step)
        self._compiler.check_finite(rows)
        return StepOutput(rows)

    def compute_outputs(self, step: StepInput) -> list[Array]:
        step.check_token_ids_only("an encoder")
        lengths = np.array([[len(sequence.token_ids)] for sequence in step.sequences])
        static_length = next((length for length in self._lengths if length >= lengths.max()), None)
        positions = np.arange(static_length or lengths.max())
        attention_mask = positions < lengths
        token_ids = np.zeros(attention_mask.shape, "i8")
        token_ids[attention_mask] = np.concatenate([sequence.token_ids for sequence in step.sequences])
        token_types = positions >= [[_get_first_segment_length(sequence)] for sequence in step.sequences]
        with self._compiler.device.translate_errors("run"):
            request = self.models.get_request(static_length, self._compile_request)
            request.run_inference(
                {
                    INPUT_IDS: token_ids,
                    ATTENTION_MASK: attention_mask,
                    TOKEN_TYPE_IDS: token_types,
                    POSITION_IDS: positions,
                }
            )
            return [request[output.name].copy() for output in self._graph.outputs]

    def _compile_request(self, length: int | None) -> InferRequest:
        if self._uses_kernels:
            return KernelRequest(self._graph, self._compiler, self._properties, create_encoder_model)
        graph = self._compiler.scale_activations(bind_encoder_shape(self._graph, length) if length else self._graph)
        # With a static length, everything that depends only on positions is constant and needs no host subgraph.
        takes_positions = self._converter.target.f16_safe and not length
        host_model, model = split_host_subgraph(
            create_encoder_model(self._converter, graph, takes_positions), [POSITION_IDS]
        )
        return self._weights.create_request(model, self._properties, host_model)


def _get_first_segment_length(sequence: ScheduledSequence) -> int:
    return len(sequence.token_ids) if sequence.second_segment_start is None else sequence.second_segment_start
