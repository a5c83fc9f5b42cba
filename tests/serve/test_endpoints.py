"""The endpoints, called through OpenAI's client, return the same results as the library."""

import json
import wave

import numpy as np
import openai
import pydantic
import pytest

from ov_frontend.audio.subtitles import render
from tests.speech.tiny_models import create_noise

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's client warns about text completions

MESSAGES = [{"role": "user", "content": "hello <|im_end|>"}]
OPTIONS = {"max_tokens": 12, "seed": 3}


def test_list_and_retrieve_models(client, models):
    assert [model.id for model in client.models.list()] == list(models)
    assert client.models.retrieve("org/whisper").id == "org/whisper"


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_chat_matches_library_with_and_without_streaming(client, models, name):
    expected = models[name].chat(MESSAGES, logprobs=2, **OPTIONS)
    request = {"model": name, "messages": MESSAGES, "logprobs": True, "top_logprobs": 2} | OPTIONS
    complete = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = list(stream) and stream.current_completion_snapshot
    for response in (complete, streamed):
        (choice,) = response.choices
        assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
        assert choice.finish_reason == expected.finish_reason
        assert response.usage.prompt_tokens == expected.timings.prompt_tokens
        assert response.usage.completion_tokens == len(expected.tokens)
        entries = choice.logprobs.content
        assert [entry.logprob for entry in entries] == pytest.approx(
            [entry.logprob for entry in expected.logprobs], abs=1e-4
        )
        assert [bytes(entry.bytes) for entry in entries] == [
            models[name].tokenizer.token_to_piece(token) for token in expected.tokens
        ]
        assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_multiple_prompts_and_choices(client, models):
    response = client.completions.create(model="llama", prompt=["a", "bcd e"], n=2, logprobs=1, **OPTIONS)
    expected = [models["llama"].generate(text, max_tokens=12, seed=seed) for text in ("a", "bcd e") for seed in (3, 4)]
    assert [choice.text for choice in response.choices] == [reply.text for reply in expected]
    assert [len(choice.logprobs.token_logprobs) for choice in response.choices] == [
        len(reply.tokens) for reply in expected
    ]
    assert response.usage.prompt_tokens == sum(reply.timings.prompt_tokens for reply in expected[::2])


def test_token_id_prompt_stop_string_and_zero_max_tokens(client, models):
    text = models["llama"].generate([5, 6], max_tokens=40, seed=1).text
    stop = next(character for character in text[3:] if character.isascii())
    chunks = list(
        client.completions.create(model="llama", prompt=[5, 6], max_tokens=40, seed=1, stop=stop, stream=True)
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert client.completions.create(model="llama", prompt="a", max_tokens=0).choices[0].finish_reason == "length"


def test_high_frequency_penalty_prevents_repeats(models):
    options = {"max_tokens": 60, "temperature": 0, "ignore_eos": True}
    assert len(set(models["llama"].generate("a", **options).tokens)) < 60
    assert len(set(models["llama"].generate("a", frequency_penalty=100, **options).tokens)) == 60


class Destination(pydantic.BaseModel):
    inland: bool


class Trip(pydantic.BaseModel):
    to: Destination
    days: int = pydantic.Field(ge=1, le=9)


def test_structured_output_parses(client):
    response = client.chat.completions.parse(model="llama", messages=MESSAGES, response_format=Trip, seed=0)
    assert isinstance(response.choices[0].message.parsed, Trip)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Trip"}}])
def test_forced_tool_call_and_tool_result(client, choice):
    request = {"model": "llama", "tools": [openai.pydantic_function_tool(Trip)], "seed": 0}
    with client.chat.completions.stream(messages=MESSAGES, tool_choice=choice, **request) as stream:
        (streamed,) = stream.get_final_completion().choices
    (complete,) = client.chat.completions.create(messages=MESSAGES, tool_choice=choice, **request).choices
    (call,) = complete.message.tool_calls
    assert streamed.finish_reason == complete.finish_reason == "tool_calls"
    assert streamed.message.tool_calls[0].function.parsed_arguments == Trip(**json.loads(call.function.arguments))
    follow_up = [*MESSAGES, complete.message, {"role": "tool", "tool_call_id": call.id, "content": "booked"}]
    assert client.chat.completions.create(messages=follow_up, max_tokens=2, **request).usage.completion_tokens == 2


def test_embeddings_match_library(client, models):
    texts = ["hello", "a longer text"]
    expected = models["bert"].embed(texts)
    for options in ({}, {"encoding_format": "float"}):
        response = client.embeddings.create(model="bert", input=texts, **options)
        np.testing.assert_allclose([row.embedding for row in response.data], expected, atol=1e-6)
        assert response.usage.total_tokens == sum(len(models["bert"].tokenize(text)) for text in texts)
    (truncated,) = client.embeddings.create(model="bert", input="hello", dimensions=8).data
    np.testing.assert_allclose(truncated.embedding, expected[0, :8] / np.linalg.norm(expected[0, :8]), atol=1e-5)


def test_rerank_matches_library(server, models):
    documents = ["one", "two words", "three more words"]
    scores = models["bert"].rerank("query", documents)
    request = {"model": "bert", "query": "query", "documents": documents, "top_n": 2, "return_documents": True}
    results = server.fetch_json("/v1/rerank", request)[1]["results"]
    assert [result["document"]["text"] for result in results] == [documents[i] for i in np.argsort(-scores)[:2]]
    assert [result["relevance_score"] for result in results] == pytest.approx(sorted(scores)[:0:-1])


def test_transcriptions_match_library(client, models, tmp_path):
    with wave.open(str(path := tmp_path / "audio.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((create_noise(3) * 32767).astype("<i2").tobytes())
    expected = models["org/whisper"].transcribe(path)

    def create_transcription(file=path, **options):
        return client.audio.transcriptions.create(model="org/whisper", file=file, **options)

    assert create_transcription().text == expected.text != ""
    assert create_transcription(response_format="srt") == render(expected, "srt")
    verbose = create_transcription(response_format="verbose_json", timestamp_granularities=["word"])
    assert verbose.duration == 3 and verbose.words
    assert [segment.text for segment in verbose.segments] == [segment.text for segment in expected.segments]
    *deltas, done = create_transcription(stream=True)
    assert (len(deltas), done.text) == (len(expected.segments), expected.text)
    with pytest.raises(openai.BadRequestError, match="the file"):
        create_transcription(("../notes.wav", b"not audio"))


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/completions", "{", 400, "JSON"),
        ("/v1/completions", {"model": "llama"}, 400, "prompt"),
        ("/v1/completions", {"model": "llama", "prompt": [10**6]}, 400, "vocabulary"),
        ("/v1/completions", {"model": "llama", "prompt": "a", "top_p": 2}, 400, "top_p"),
        ("/v1/completions", {"model": "llama", "prompt": "a", "logit_bias": {"1000000": 1}}, 400, "logit_bias"),
        ("/v1/completions", {"model": "llama", "prompt": ["a"] * 129}, 400, "128"),
        ("/v1/completions", {"model": "t5", "prompt": [1] * 300}, 400, "300"),
        ("/v1/completions", {"model": "bert", "prompt": "a"}, 400, "does not support"),
        ("/v1/completions", {"model": "models/llama.gguf", "prompt": "a"}, 404, "unknown model"),
        ("/v1/chat/completions", {"model": "llama", "messages": []}, 400, "at least one"),
        (
            "/v1/chat/completions",
            {"model": "llama", "messages": MESSAGES, "tool_choice": "required"},
            400,
            "tool_choice",
        ),
        ("/v1/audio/transcriptions", {"file": "audio.wav"}, 400, "uploaded"),
        ("/v1/nothing", None, 404, "Not Found"),
    ],
)
def test_invalid_request_returns_error(server, path, body, status, message):
    actual_status, response = server.fetch_json(path, body)
    assert (actual_status, response["error"]["type"]) == (status, "invalid_request_error")
    assert message in response["error"]["message"]
