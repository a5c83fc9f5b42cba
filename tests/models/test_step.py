"""The optional inputs and outputs of a runner's step: input embeddings, positions and hidden states."""

import numpy as np
import pytest
from gguf import GGUFReader

import ov_frontend as ovf
from ov_frontend.runtime.cache.base import SequenceState
from ov_frontend.runtime.runners.paged import PagedRunner
from ov_frontend.runtime.runners.stateless import StatelessRunner
from ov_frontend.runtime.runners.step import ScheduledSequence, StepInput
from tests.embeddings.tiny_models import N_EMBD, write_t5
from tests.support.graphs import compute_nmse
from tests.support.hybrids import write_hybrid
from tests.support.tiny_models import create_token_ids

PROMPT_IDS = create_token_ids(11)
PLACEHOLDER_IDS = [0] * len(PROMPT_IDS)
NEXT_TOKEN_ID = 7
POSITIONS_WITH_GAP = [*range(5), *range(40, 47)]  # for the prompt and the next token
MAX_NMSE = 1e-9
MIN_DIFFERENT_NMSE = 1e-4


@pytest.fixture(scope="module")
def static_model(llama_path):
    """A model whose chunk is longer than PROMPT_IDS, so that the prefill step is padded."""
    return ovf.load(llama_path, precision="exact", static=True, chunk=16)


@pytest.fixture(scope="module")
def hybrid_model(tmp_path_factory):
    return ovf.load(write_hybrid(tmp_path_factory.mktemp("hybrid") / "m.gguf", "qwen35"), precision="exact")


@pytest.fixture(params=["model", "static_model", "hybrid_model"], ids=["paged", "static", "hybrid"])
def decoder_model(request):
    return request.getfixturevalue(request.param)


def read_matrix(model, name):
    """Return the f32 tensor `name` of the model's file, as [n_vocab, n_embd]."""
    return next(np.array(tensor.data) for tensor in GGUFReader(model.path).tensors if tensor.name == name)


def read_embeddings(model, token_ids):
    return read_matrix(model, "token_embd.weight")[token_ids]


def run_prefill_and_decode(model, token_ids=PROMPT_IDS, embeddings=None, positions=None, returns_hidden_states=False):
    """Return the outputs of a step of `token_ids` and of a following step of NEXT_TOKEN_ID.

    `embeddings` applies to the first step, and `positions` covers both.
    """
    state = SequenceState()
    prefill = ScheduledSequence(state, token_ids, len(token_ids), embeddings, positions and positions[:-1])
    decode = ScheduledSequence(state, [NEXT_TOKEN_ID], 1, positions=positions and positions[-1:])
    return [model.runner.run(StepInput([sequence], returns_hidden_states)) for sequence in (prefill, decode)]


def compute_step_errors(expected_outputs, actual_outputs):
    """Return the NMSE of each step's logits."""
    pairs = zip(expected_outputs, actual_outputs, strict=True)
    return np.array([compute_nmse(expected.logits, actual.logits) for expected, actual in pairs])


def test_embeddings_give_logits_of_their_token_ids(decoder_model):
    expected = run_prefill_and_decode(decoder_model)
    actual = run_prefill_and_decode(decoder_model, PLACEHOLDER_IDS, read_embeddings(decoder_model, PROMPT_IDS))
    assert compute_step_errors(expected, actual).max() < MAX_NMSE
    without_embeddings = run_prefill_and_decode(decoder_model, PLACEHOLDER_IDS)
    assert compute_step_errors(expected, without_embeddings).min() > MIN_DIFFERENT_NMSE


def test_single_embedding_gives_logits_of_its_token_id(decoder_model):
    _, expected = run_prefill_and_decode(decoder_model)
    state = SequenceState()
    decoder_model.runner.run(StepInput([ScheduledSequence(state, PROMPT_IDS, 0)]))
    sequence = ScheduledSequence(state, [0], 1, read_embeddings(decoder_model, [NEXT_TOKEN_ID]))
    assert compute_nmse(expected.logits, decoder_model.runner.run(StepInput([sequence])).logits) < MAX_NMSE


@pytest.mark.parametrize("embedded_index", [0, 1])
def test_paged_step_mixes_token_and_embedding_sequences(model, embedded_index):
    prompts = [PROMPT_IDS, create_token_ids(6, seed=1)]
    expected = [run_prefill_and_decode(model, prompt) for prompt in prompts]
    prefill = [ScheduledSequence(SequenceState(), prompt, len(prompt)) for prompt in prompts]
    prefill[embedded_index].embeddings = read_embeddings(model, prompts[embedded_index])
    prefill[embedded_index].token_ids = [0] * len(prompts[embedded_index])
    decode = [ScheduledSequence(sequence.state, [NEXT_TOKEN_ID], 1) for sequence in prefill]
    for step_index, sequences in enumerate((prefill, decode)):
        expected_logits = np.concatenate([outputs[step_index].logits for outputs in expected])
        assert compute_nmse(expected_logits, model.runner.run(StepInput(sequences)).logits) < MAX_NMSE


def test_hidden_states_times_output_matrix_equal_logits(decoder_model):
    output_matrix = read_matrix(decoder_model, "output.weight")
    expected = run_prefill_and_decode(decoder_model)
    actual = run_prefill_and_decode(decoder_model, returns_hidden_states=True)
    assert [output.hidden_states for output in expected] == [None, None]
    assert [len(output.hidden_states) for output in actual] == [len(PROMPT_IDS), 1]
    assert compute_step_errors(expected, actual).max() < MAX_NMSE
    for output in actual:
        assert compute_nmse(output.logits, output.hidden_states @ output_matrix.T) < MAX_NMSE


def test_rope_logits_depend_only_on_relative_positions(decoder_model):
    expected = run_prefill_and_decode(decoder_model)
    shifted = run_prefill_and_decode(decoder_model, positions=range(30, 30 + len(PROMPT_IDS) + 1))
    assert compute_step_errors(expected, shifted).max() < MAX_NMSE
    with_gap = run_prefill_and_decode(decoder_model, positions=POSITIONS_WITH_GAP)
    assert compute_step_errors(expected, with_gap).min() > MIN_DIFFERENT_NMSE


def test_paged_and_stateless_runners_agree_on_positions_with_gap(model, static_model):
    assert isinstance(model.runner, PagedRunner)
    assert isinstance(static_model.runner, StatelessRunner)
    expected = run_prefill_and_decode(model, positions=POSITIONS_WITH_GAP)
    actual = run_prefill_and_decode(static_model, positions=POSITIONS_WITH_GAP)
    assert compute_step_errors(expected, actual).max() < MAX_NMSE


def test_t5_runner_rejects_embeddings(tmp_path):
    model = ovf.load(write_t5(tmp_path / "m.gguf"), precision="exact")
    sequence = ScheduledSequence(SequenceState(), [0], 1, np.zeros((1, N_EMBD), "f4"), encoder_token_ids=[1, 2])
    with pytest.raises(ovf.UnsupportedError, match="T5 supports no input embeddings"):
        model.runner.run(StepInput([sequence]))
    assert sequence.state.token_ids == []
