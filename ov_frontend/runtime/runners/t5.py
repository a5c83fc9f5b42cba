"""Runs T5's encoder once for each sequence, and then its decoder one token at a time."""

from collections.abc import Sequence

import numpy as np

from op_table.ggml.blocks import Array
from op_table.ggml.graph import Graph
from ov_frontend.models.architectures.t5 import T5
from ov_frontend.models.inputs import INPUT_IDS, POSITION_IDS
from ov_frontend.runtime.backend.compiler import UNPINNED, Compiler
from ov_frontend.runtime.backend.device_weights import DeviceWeights
from ov_frontend.runtime.backend.infer_request import InferRequest
from ov_frontend.runtime.backend.kernel_request import KernelRequest
from ov_frontend.runtime.backend.memory_budget import count_weight_bytes
from ov_frontend.runtime.backend.model_cache import ModelCache
from ov_frontend.runtime.backend.precision import should_use_t5_kernels
from ov_frontend.runtime.backend.shape_buckets import bind_t5_decoder_shape
from ov_frontend.runtime.cache.base import SequenceState
from ov_frontend.runtime.cache.encoder_decoder import EncoderDecoderCache
from ov_frontend.runtime.cache.manager import CacheManager
from ov_frontend.runtime.runners.base import DecoderRunner, RunnerInfo
from ov_frontend.runtime.runners.encoder import EncoderRunner
from ov_frontend.runtime.runners.step import ScheduledSequence, StepInput, StepOutput
from ov_frontend.translate.signatures.t5 import ENCODER_ATTENTION_MASK, create_t5_decoder_model


class T5Runner(DecoderRunner):
    """A step gives the logits of each sequence's last token. Sequences cannot be forked or trimmed."""

    def __init__(self, t5: T5, compiler: Compiler, context: int) -> None:
        device = compiler.device
        info = RunnerInfo(t5.encoder.n_vocab, count_weight_bytes(t5.decoder).total, supports_batching=not device.static)
        super().__init__(compiler, info, CacheManager(), ModelCache())
        self._encoder = EncoderRunner(t5.cross_kv, compiler, context, should_use_t5_kernels(device, t5.cross_kv))
        graph = bind_t5_decoder_shape(t5.decoder, context) if device.static else t5.decoder
        self._request = self.models.get_request(None, lambda _: _compile_decoder(graph, compiler))
        cross_names = [cache.name for cache in t5.cross_kv.outputs]
        self_names = [row.name.removesuffix(".out") for row in graph.outputs[1:]]
        self._kv = EncoderDecoderCache(self._request, device, context, cross_names, self_names)
        warm_up = ScheduledSequence(SequenceState(), [t5.decoder_start_token_id], 1, encoder_token_ids=[0])
        self.run(StepInput([warm_up]))  # the plugin repacks the weights in the first run

    def encode_prompt(self, state: SequenceState, token_ids: Sequence[int]) -> None:
        """Run the encoder, and cache its keys and values for the empty sequence `state`."""
        outputs = self._encoder.compute_outputs(StepInput([ScheduledSequence(state, token_ids, 0)]))
        self._kv.add_sequence(state, np.concatenate(outputs)[:, :, : len(token_ids)])

    def _execute_step(self, step: StepInput) -> StepOutput:
        step.check_token_ids_only("T5")
        for sequence in step.sequences:
            if sequence.state not in self._kv:
                self.encode_prompt(sequence.state, sequence.encoder_token_ids)
            # A request that was removed and added again has several tokens to recompute.
            for position, token_id in zip(sequence.get_positions(), sequence.token_ids[:-1], strict=False):
                self._decode_tokens([sequence.state], [token_id], [position])
        states = [sequence.state for sequence in step.sequences]
        token_ids = [sequence.token_ids[-1] for sequence in step.sequences]
        positions = [sequence.get_positions()[-1] for sequence in step.sequences]
        return StepOutput(self._decode_tokens(states, token_ids, positions))

    def _decode_tokens(self, states: list[SequenceState], token_ids: list[int], positions: list[int]) -> Array:
        mask = self._kv.bind_sequences(states, positions)
        self._request.run_inference(
            {
                INPUT_IDS: np.reshape(token_ids, (-1, 1)),
                POSITION_IDS: np.reshape(positions, (-1, 1)),
                ENCODER_ATTENTION_MASK: mask,
            }
        )
        logits = self._request["logits"][:, 0].copy()
        self._compiler.check_finite(logits)
        self._kv.store_new_rows(positions)
        return logits


def _compile_decoder(graph: Graph, compiler: Compiler) -> InferRequest:
    graph = compiler.scale_activations(compiler.optimize_graph(graph))
    if should_use_t5_kernels(compiler.device, graph):
        return KernelRequest(graph, compiler, UNPINNED, create_t5_decoder_model)
    return DeviceWeights(compiler).create_request(create_t5_decoder_model(compiler.create_converter(), graph), UNPINNED)
