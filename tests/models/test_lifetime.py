"""Concurrent use and closing of each model type."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import ov_frontend as ovf
from ov_frontend.runtime.backend.infer_request import InferRequest
from tests.embeddings.tiny_models import write_bert, write_t5
from tests.speech import tiny_models as speech
from tests.support.hybrids import write_hybrid
from tests.support.tiny_models import create_token_ids, write_tiny_model


def generate_tokens(model, seed):
    return model.generate(create_token_ids(4 + 3 * seed, seed), max_tokens=8, seed=seed).tokens


def embed_tokens(model, seed):
    return model.embed([create_token_ids(4 + 3 * seed, seed)]).tolist()


def transcribe_noise(model, seed):
    return model.transcribe(
        speech.create_noise(3 - seed / 10, seed), "en", temperature=0, no_speech_threshold=1
    ).segments


MODEL_CASES = {
    "paged": (write_tiny_model, {}, generate_tokens),
    "static": (write_tiny_model, {"static": True, "chunk": 8}, generate_tokens),
    "pooled": (write_tiny_model, {}, embed_tokens),
    "recurrent": (lambda path: write_hybrid(path, "jamba"), {}, generate_tokens),
    "t5": (write_t5, {}, generate_tokens),
    "encoder": (write_bert, {}, embed_tokens),
    "speech": (speech.write_tiny_whisper, {}, transcribe_noise),
}


@pytest.fixture
def live_requests(monkeypatch):
    """A weak set of the InferRequests that this test creates. The cycle collector is disabled."""
    instances = weakref.WeakSet()
    initialize_request = InferRequest.__init__

    def track_request(request, compiled):
        instances.add(request)
        initialize_request(request, compiled)

    monkeypatch.setattr(InferRequest, "__init__", track_request)
    gc.disable()
    yield instances
    gc.enable()


@pytest.mark.parametrize("model_type", MODEL_CASES)
def test_threads_share_model_until_closed(model_type, tmp_path, live_requests):
    write_model, options, use_model = MODEL_CASES[model_type]
    with (
        ovf.load(write_model(tmp_path / "model"), precision="exact", **options) as model,
        ThreadPoolExecutor(4) as pool,
    ):
        concurrent_results = list(pool.map(use_model, [model] * 8, range(8)))
        assert concurrent_results == [use_model(model, seed) for seed in range(8)]
        assert concurrent_results != concurrent_results[:1] * 8
        assert live_requests
    assert not live_requests
    with pytest.raises(ovf.InputError, match="has been closed"):
        use_model(model, 0)
    model.close()
    assert "'model'" in repr(model)


def test_close_frees_requests_despite_sequence_stream_and_draft(llama_path, live_requests):
    model = ovf.load(llama_path, draft=llama_path)
    sequence = model.sequence()
    stream = model.stream("hello", ignore_eos=True)
    sequence.extend([1, 2])
    next(stream)
    model.close()
    assert not live_requests
    for use_model in (lambda: sequence.extend([3]), lambda: list(stream)):
        with pytest.raises(ovf.InputError, match="has been closed"):
            use_model()


def test_unreferenced_model_is_freed_without_cycle_collection(llama_path, live_requests):
    assert ovf.load(llama_path).generate("hello", max_tokens=2).tokens
    assert not live_requests


def test_close_waits_for_running_step_and_aborts_reply(llama_path, monkeypatch):
    model = ovf.load(llama_path)
    run_inference = InferRequest.run_inference
    is_running = threading.Event()
    events = []

    def run_inference_slowly(request, inputs):
        is_running.set()
        closing_thread.join(0.1)
        run_inference(request, inputs)
        events.append("step")

    def close_during_step():
        is_running.wait()
        model.close()
        events.append("closed")

    closing_thread = threading.Thread(target=close_during_step)
    monkeypatch.setattr(InferRequest, "run_inference", run_inference_slowly)
    closing_thread.start()
    with pytest.raises(ovf.InputError, match="has been closed"):
        model.generate("hello", ignore_eos=True)
    closing_thread.join()
    assert (events[0], events[-1]) == ("step", "closed")
