"""The input and output of one step of a runner."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from op_table.errors import UnsupportedError
from op_table.ggml.blocks import Array
from ov_frontend.models.inputs import INPUT_EMBEDDINGS, TOKEN_MASK, DecoderVariant
from ov_frontend.runtime.cache.base import SequenceState


@dataclass(slots=True)
class ScheduledSequence:
    """The new tokens of one sequence. Their cache indices follow those of `state.token_ids`."""

    state: SequenceState
    token_ids: Sequence[int]
    n_logits: int  # how many of the last tokens need outputs
    # [tokens, n_embd], in place of the embeddings of `token_ids`. The ids remain the prefix cache's key.
    embeddings: Array | None = None
    positions: Sequence[int] | None = None  # for RoPE and learned positions; by default the cache indices
    encoder_token_ids: Sequence[int] = ()  # the prompt of an encoder-decoder model
    second_segment_start: int | None = None  # for an encoder: the index at which the second text of a pair starts

    def get_positions(self) -> Sequence[int]:
        n_past = len(self.state.token_ids)
        return range(n_past, n_past + len(self.token_ids)) if self.positions is None else self.positions


@dataclass(slots=True)
class StepInput:
    sequences: Sequence[ScheduledSequence]
    returns_hidden_states: bool = False

    @property
    def variant(self) -> DecoderVariant:
        """The decoder variant that can run this step."""
        takes_embeddings = any(sequence.embeddings is not None for sequence in self.sequences)
        return DecoderVariant(takes_embeddings, self.returns_hidden_states)

    def create_embedding_inputs(self, n_rows: int) -> dict[str, Array]:
        """Return the inputs that replace token embeddings, padded to `n_rows` tokens. Without embeddings, none."""
        inputs: dict[str, Array] = {}
        start = 0
        for sequence in self.sequences:
            end = start + len(sequence.token_ids)
            if sequence.embeddings is not None:
                if not inputs:
                    inputs[INPUT_EMBEDDINGS] = np.zeros((n_rows, sequence.embeddings.shape[1]), "f4")
                    inputs[TOKEN_MASK] = np.ones((n_rows, 1), "f4")
                inputs[INPUT_EMBEDDINGS][start:end] = sequence.embeddings
                inputs[TOKEN_MASK][start:end] = 0
            start = end
        return inputs

    def check_token_ids_only(self, runner_name: str) -> None:
        """Raise UnsupportedError if the step has embeddings or positions, or requests hidden states."""
        if any(self.variant) or any(sequence.positions is not None for sequence in self.sequences):
            raise UnsupportedError(f"{runner_name} supports no input embeddings, positions or hidden states")


@dataclass(slots=True)
class StepOutput:
    """Each array has `n_logits` rows for each sequence, in the order of the sequences."""

    logits: Array
    hidden_states: Array | None = None  # the input of the output matrix, if it was requested
