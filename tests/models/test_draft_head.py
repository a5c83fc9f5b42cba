from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

import ov_frontend as ovf
from op_table.ggml import Tensor
from ov_frontend import models
from ov_frontend.formats.gguf_file import read_gguf
from ov_frontend.models.builder import BatchLayout
from ov_frontend.runtime.cache.base import SequenceState
from ov_frontend.runtime.generation.draft_head import DraftHeadProposer
from ov_frontend.runtime.generation.proposers import NgramProposer
from ov_frontend.runtime.generation.speculation import DraftToken
from ov_frontend.runtime.resource import Resource
from ov_frontend.runtime.runners import paged
from ov_frontend.runtime.runners.base import StepCost
from ov_frontend.runtime.runners.step import ScheduledSequence, StepInput
from tests.references.reference import sample_logits
from tests.support.draft_heads import write_counting_model, write_draft_head_model
from tests.support.families import N_EMBD, write_family
from tests.support.graphs import compute_nmse
from tests.support.steps import assert_replies_match, record_step_lengths
from tests.support.tiny_models import N_VOCAB, create_token_ids

OPTIONS = {"max_tokens": 100, "ignore_eos": True, "seed": 1, "logprobs": 0}
PROMPT = create_token_ids(40)


def load_model(path, **options):
    """Load a model without the compiled model for single tokens, which halves the time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paged, "should_compile_decode_model", lambda *_: False)
        return ovf.load(path, **{"precision": "exact"} | options)


@pytest.fixture(scope="module")
def counting_model(tmp_path_factory):
    model = ovf.load(write_counting_model(tmp_path_factory.mktemp("counting") / "m.gguf"), precision="exact")
    model.runner.info = replace(model.runner.info, step_cost=StepCost(0.2, 0.11))
    return model


@pytest.fixture(scope="module")
def random_model(tmp_path_factory):
    return load_model(write_draft_head_model(tmp_path_factory.mktemp("random") / "m.gguf", "glm4moe"))


def record_head_steps(model, monkeypatch):
    """Return a list that receives the new token count and the last logits of each later step of the draft head."""
    steps = []
    run_step = model.runner.draft_head.run

    def record_step(step):
        output = run_step(step)
        steps.append((len(step.sequences[0].token_ids), output.logits[0]))
        return output

    monkeypatch.setattr(model.runner.draft_head, "run", record_step)
    return steps


def compute_draft_logits(model, token_ids, draft_count):
    """Return the head's logits for each draft token after `token_ids`, which both models compute in two steps."""
    state = SequenceState()
    for part in (token_ids[:9], token_ids[9:-1]):
        model.runner.run(StepInput([ScheduledSequence(state, part, 0)]))
    proposer = DraftHeadProposer(Resource(lambda: model.runner), state, len(token_ids) - 3, 0.1)
    with pytest.MonkeyPatch.context() as patch:
        steps = record_head_steps(model, patch)
        list(islice(proposer.propose_tokens(token_ids, draft_count), draft_count))
    return np.stack([logits for _, logits in steps[1:]])


@pytest.mark.parametrize("architecture", sorted(models.DRAFT_HEADS.keys() - {"glm4"}))
def test_draft_logits_match_llama_cpp(tmp_path, reference, architecture):
    model = load_model(write_draft_head_model(tmp_path / "m.gguf", architecture))
    expected = reference.compute_draft_logits(model.path, PROMPT, 4)
    assert compute_nmse(expected, sample_logits(compute_draft_logits(model, PROMPT, 4))) < 1e-5


def test_glm4_head_that_ignores_hidden_states_matches_one_layer_model(tmp_path, reference):
    """llama.cpp does not run GLM-4's head, so the reference is an ordinary model with the same layer."""
    embeddings = np.random.default_rng(0).choice([-1.0, 1.0], (N_VOCAB, N_EMBD))  # an RMS norm does not change them
    tensors = {"token_embd.weight": embeddings, "blk.2.nextn.enorm.weight": np.ones(N_EMBD)}
    tensors |= {"blk.2.nextn.eh_proj.weight": np.eye(N_EMBD, 2 * N_EMBD), "blk.2.nextn.shared_head_norm.weight": None}
    model = load_model(write_draft_head_model(tmp_path / "m.gguf", "glm4", tensors))
    layer = {
        name.replace("blk.2.", "blk.0."): np.frombuffer(tensor.data, "f4").reshape(
            [n for n in tensor.ne[::-1] if n > 1]
        )
        for name, tensor in read_gguf(model.path).tensors.items()
        if name.startswith("blk.2.") and "nextn" not in name
    }
    layer |= {name.replace("blk.0.", "blk.1."): None for name in layer} | {"token_embd.weight": embeddings}
    expected = reference.compute_logits(
        write_family(tmp_path / "1.gguf", "glm4", {"block_count": 1}, layer), PROMPT, 39
    )
    assert compute_nmse(expected, sample_logits(compute_draft_logits(model, PROMPT, 1))) < 1e-5


def test_main_logits_match_llama_cpp(random_model, reference):
    actual = random_model.sequence().extend(PROMPT)
    assert (
        compute_nmse(reference.compute_logits(random_model.path, PROMPT, len(PROMPT) - 1), sample_logits(actual)) < 1e-5
    )


def test_accepted_drafts_save_steps(counting_model, monkeypatch):
    options = OPTIONS | {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
    step_lengths = record_step_lengths(counting_model, monkeypatch)
    expected = counting_model.generate([1], speculate=False, **options)
    assert len(step_lengths) == 100
    assert 1 < np.count_nonzero(np.diff(expected.tokens) != 1) < 20  # the draft tokens to reject
    step_lengths.clear()
    monkeypatch.setattr(NgramProposer, "propose_tokens", lambda *_: [])
    assert_replies_match(counting_model.generate([1], **options), expected)
    assert len(step_lengths) < 50


def test_head_with_random_weights_is_rarely_run(random_model, monkeypatch):
    options = OPTIONS | {"max_tokens": 300}
    expected = random_model.generate(PROMPT, speculate=False, **options)
    head_steps = record_head_steps(random_model, monkeypatch)
    assert_replies_match(random_model.generate(PROMPT, **options), expected)
    assert 0 < len(head_steps) < 15


@pytest.mark.parametrize("shared_length", [10, 36])  # the cached sequence is forked or continued
def test_head_continues_cached_prefix(random_model, monkeypatch, shared_length):
    first_prompt = create_token_ids(40, shared_length)
    prompt = first_prompt[:shared_length] + create_token_ids(30, seed=1)
    random_model.generate(first_prompt, **OPTIONS | {"max_tokens": 5})
    with monkeypatch.context() as patch:
        head_steps = record_head_steps(random_model, patch)
        reply = random_model.generate(prompt, **OPTIONS | {"max_tokens": 3})
    token_count, actual = head_steps[0]
    assert (reply.timings.cached_tokens, token_count) == (shared_length, 31)
    assert compute_nmse(compute_draft_logits(random_model, prompt + reply.tokens[:1], 1)[0], actual) < 1e-7


def test_head_reads_hidden_states_from_batched_steps(random_model, monkeypatch):
    scheduler = random_model.create_scheduler()
    scheduler.add_request(random_model.create_request([1, 2, 3], **OPTIONS | {"max_tokens": 4}))
    scheduler.add_request(request := random_model.create_request(create_token_ids(20, seed=3), **OPTIONS))
    with monkeypatch.context() as patch:
        head_steps = record_head_steps(random_model, patch)
        while not head_steps:
            token_ids = list(request.token_ids)
            scheduler.run_step()
    assert len(token_ids) == 24
    assert compute_nmse(compute_draft_logits(random_model, token_ids, 1)[0], head_steps[0][1]) < 1e-7


def test_head_reads_hidden_states_from_undone_step(counting_model, monkeypatch):
    options = OPTIONS | {"temperature": 0}
    first_ids = counting_model.generate(PROMPT, speculate=False, **options | {"max_tokens": 4}).tokens
    wrong_drafts = iter([[DraftToken(token_id, 1.0, 0) for token_id in (*first_ids[1:3], first_ids[3] ^ 1)]])
    monkeypatch.setattr(NgramProposer, "propose_tokens", lambda *_: next(wrong_drafts, []))
    with monkeypatch.context() as patch:
        head_steps = record_head_steps(counting_model, patch)
        counting_model.generate(PROMPT, **options | {"max_tokens": 6})
    assert compute_nmse(compute_draft_logits(counting_model, PROMPT + first_ids, 1)[0], head_steps[0][1]) < 1e-9


@pytest.mark.parametrize(
    "tensors",
    [
        {"blk.2.nextn.eh_proj.weight": None},
        {"blk.2.attn_q.weight": None},
        {"blk.2.nextn.hnorm.weight": np.ones(3)},
        {"blk.2.nextn.unknown.weight": np.ones(3)},
    ],
)
def test_unusable_head_is_skipped(tmp_path, tensors):
    file = read_gguf(write_draft_head_model(tmp_path / "m.gguf", "qwen35", tensors))
    decoder = models.build_decoder(file, BatchLayout.PAGED)
    assert decoder.draft_head is None
    assert [output.name for output in decoder.graph.outputs if not output.cache] == ["logits"]


def test_head_that_fails_is_disabled(tmp_path, caplog):
    tensors = {"blk.2.nextn.hnorm.weight": np.full(N_EMBD, np.nan)}
    model = load_model(write_draft_head_model(tmp_path / "m.gguf", "glm4", tensors))
    expected = model.generate(PROMPT, speculate=False, **OPTIONS)
    assert model.runner.draft_head.models.compilation_count == 0
    assert_replies_match(model.generate(PROMPT, **OPTIONS), expected)
    assert model.runner.draft_head is None
    assert caplog.text.count("multi-token prediction layer is disabled") == 1


def test_shared_matrices_are_converted_once(tmp_path, monkeypatch):
    values = np.random.default_rng(0).standard_normal((N_VOCAB, N_EMBD)) / 8
    tensors = {"output.weight": (values, "q8_0"), "token_embd.weight": (values[::-1], "q8_0")}
    tensors["blk.0.attn_output.weight"] = values[:N_EMBD], "q8_0"  # which the head does not share
    read_names = []
    read_blocks = Tensor.read_blocks
    monkeypatch.setattr(Tensor, "read_blocks", lambda self: read_names.append(self.name) or read_blocks(self))
    model = load_model(write_draft_head_model(tmp_path / "m.gguf", "glm4", tensors), precision="auto")
    model.generate(PROMPT, **OPTIONS | {"max_tokens": 3})
    assert model.runner.draft_head.models.compilation_count == 1
    output_count, embeddings_count, unshared_count = map(read_names.count, tensors)
    assert output_count == embeddings_count == unshared_count > 0
