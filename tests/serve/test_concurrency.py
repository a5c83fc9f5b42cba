"""Concurrent requests: batching, client disconnects and failure isolation."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from ov_frontend.runtime.generation.request import GenerationRequest
from ov_frontend.runtime.generation.scheduler import Scheduler
from ov_frontend.runtime.runners.paged import PagedRunner
from tests.serve.servers import UNBOUNDED_REQUEST
from tests.support.tiny_models import create_token_ids

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's client warns about text completions


def stream_completion(client, name, prompt, seed, max_chunks=None):
    request = {"model": name, "prompt": prompt, "max_tokens": 30, "seed": seed, "stream": True}
    with client.completions.create(**request) as chunks:
        return "".join(chunk.choices[0].text for _, chunk in zip(range(max_chunks or 99), chunks, strict=False))


def test_disconnects_do_not_affect_concurrent_clients(server, models):
    prompts = [create_token_ids(2 + seed % 40, seed) for seed in range(32)]
    expected = [models["llama"].generate(ids, max_tokens=30, seed=seed).text for seed, ids in enumerate(prompts)]
    with ThreadPoolExecutor(8) as pool:
        actual = list(
            pool.map(lambda i: stream_completion(server.client, "llama", prompts[i], i, 3 * (i % 4 == 0)), range(32))
        )
    assert [text for i, text in enumerate(actual) if i % 4] == [text for i, text in enumerate(expected) if i % 4]
    server.wait_for_generation_count(0)


@pytest.mark.parametrize("stream", [False, True])
def test_requests_are_batched_until_clients_disconnect(server, monkeypatch, stream):
    batch_sizes = []
    original_run = PagedRunner.run
    monkeypatch.setattr(
        PagedRunner, "run", lambda self, batch: batch_sizes.append(len(batch.sequences)) or original_run(self, batch)
    )
    connections = [server.send_request("/v1/completions", UNBOUNDED_REQUEST | {"stream": stream}) for _ in range(3)]
    server.wait_for_generation_count(3)
    server.fetch_json("/v1/completions", UNBOUNDED_REQUEST | {"max_tokens": 2})
    assert max(batch_sizes) == 4
    for connection in connections:
        connection.close()
    server.wait_for_generation_count(0)


@pytest.mark.parametrize(
    ("name", "failure_stage"), [("llama", "step"), ("llama", "sampling"), ("mamba", "sampling"), ("t5", "sampling")]
)
def test_failure_does_not_affect_other_requests(server, models, monkeypatch, name, failure_stage):
    prompts = [create_token_ids(5, seed) for seed in range(4)]
    expected = [models[name].generate(ids, max_tokens=30, seed=1).text for ids in prompts]
    original_run = PagedRunner.run
    original_sample = GenerationRequest.sample_next_token
    original_run_step = Scheduler.run_step
    is_batch_full = []

    def run_step_once_full(self):
        """Run no step until all 5 requests are scheduled, so that the failure occurs in a shared batch."""
        is_batch_full.append(len(self) == 5)
        return original_run_step(self) if any(is_batch_full) else []

    def run_or_fail(self, batch):
        sequences = ([*sequence.state.token_ids, *sequence.token_ids] for sequence in batch.sequences)
        if any(tokens[:2] == [7, 7] and len(tokens) > 5 for tokens in sequences):
            raise RuntimeError("secret")
        return original_run(self, batch)

    def sample_or_fail(self, logits):
        if self.settings.seed == 2 and len(self.pieces) == 3:
            raise RuntimeError("secret")
        return original_sample(self, logits)

    monkeypatch.setattr(Scheduler, "run_step", run_step_once_full)
    monkeypatch.setattr(
        *(PagedRunner, "run", run_or_fail)
        if failure_stage == "step"
        else (GenerationRequest, "sample_next_token", sample_or_fail)
    )
    with ThreadPoolExecutor(5) as pool:
        failing_request = pool.submit(stream_completion, server.client, name, [7, 7], 2)
        server.wait_for_generation_count(1)
        assert list(pool.map(lambda ids: stream_completion(server.client, name, ids, 1), prompts)) == expected
    with pytest.raises(openai.APIError, match="failed with RuntimeError; see the server log"):
        failing_request.result()
