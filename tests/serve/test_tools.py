import json

import pytest
from click.testing import CliRunner

from ov_frontend.cli import dispatch_command
from tests.serve.servers import run_server
from tests.support.scripted import script_replies
from tests.text.replies import SCHEMAS, TOOLS

LONG_KEY = "z" * 200
CALLS = [("find", {"key": LONG_KEY}), ("set-row", {"n": 3})]
CALL_TEXT = "".join(f"<tool_call>{json.dumps({'name': name, 'arguments': value})}</tool_call>" for name, value in CALLS)
ANTHROPIC_TOOLS = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
MESSAGES = [{"role": "user", "content": "Why?"}]


@pytest.fixture(autouse=True)
def _scripted_replies(models, monkeypatch):
    def select_reply(prompt):
        return "It is four." if "RESULT" in prompt else f"<think>Add them.</think>\n\nLet me see.\n{CALL_TEXT}"

    script_replies(monkeypatch, models["llama"], select_reply)


def test_library_tool_loop(models):
    reply = models["llama"].chat("Why?", tools=TOOLS)
    assert (reply.reasoning, reply.text) == ("Add them.", "Let me see.")
    assert [(call.name, call.arguments) for call in reply.tool_calls] == CALLS
    results = [{"role": "tool", "tool_call_id": call.id, "content": "RESULT"} for call in reply.tool_calls]
    assert models["llama"].chat([*MESSAGES, reply.message, *results], tools=TOOLS).text == "It is four."


def test_command_prints_reasoning_to_standard_error(models, monkeypatch):
    monkeypatch.setattr("ov_frontend.load", lambda *_, **__: models["llama"])
    result = CliRunner().invoke(dispatch_command, ["run", str(models["llama"].path), "Why?", "--reasoning", "on"])
    assert result.stdout == f"Let me see.\n{CALL_TEXT}\n"
    assert result.stderr.startswith("Add them.\n")


def test_stream_yields_only_the_text(models):
    assert "".join(models["llama"].stream(MESSAGES, tools=TOOLS)) == "Let me see."
    delta_types = [delta.type for delta in models["llama"].stream(MESSAGES, tools=TOOLS).iterate_deltas()]
    assert list(dict.fromkeys(delta_types)) == ["reasoning", "text", "tool_call", "arguments"]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_chat_completions_tool_loop(client, is_streamed):
    def complete_chat(messages):
        if not is_streamed:
            return client.chat.completions.create(model="llama", messages=messages, tools=TOOLS).choices[0]
        with client.chat.completions.stream(model="llama", messages=messages, tools=TOOLS) as stream:
            return stream.get_final_completion().choices[0]

    choice = complete_chat(MESSAGES)
    message = choice.message
    assert (message.reasoning_content, message.content) == ("Add them.", "Let me see.")
    assert [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls] == CALLS
    assert choice.finish_reason == "tool_calls"
    results = [{"role": "tool", "tool_call_id": call.id, "content": "RESULT"} for call in message.tool_calls]
    choice = complete_chat([*MESSAGES, message, *results])
    assert (choice.message.content, choice.finish_reason) == ("It is four.", "stop")


@pytest.mark.parametrize("is_streamed", [False, True])
def test_responses_tool_loop(client, is_streamed):
    def create_response(items):
        request = {
            "model": "llama",
            "input": items,
            "tools": [tool["function"] | {"type": "function"} for tool in TOOLS],
        }
        if not is_streamed:
            return client.responses.create(**request)
        with client.responses.stream(**request) as stream:
            text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
            response = stream.get_final_response()
        assert text == response.output_text
        return response

    response = create_response("Why?")
    reasoning, _, *calls = response.output
    assert (reasoning.content[0].text, response.output_text) == ("Add them.", "Let me see.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "RESULT"} for call in calls]
    assert create_response([*MESSAGES, *response.output, *results]).output_text == "It is four."


@pytest.mark.parametrize("is_streamed", [False, True])
def test_anthropic_messages_tool_loop(server, is_streamed):
    anthropic = pytest.importorskip("anthropic")
    http_client = anthropic.DefaultHttpxClient(trust_env=False)
    client = anthropic.Anthropic(base_url=f"http://127.0.0.1:{server.port}", api_key="unused", http_client=http_client)

    def create_message(messages):
        request = {"model": "llama", "messages": messages, "tools": ANTHROPIC_TOOLS, "max_tokens": 999}
        if not is_streamed:
            return client.messages.create(**request)
        with client.messages.stream(**request) as stream:
            return stream.get_final_message()

    message = create_message(MESSAGES)
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("Add them.", "Let me see.", "tool_use")
    assert [(call.name, call.input) for call in calls] == CALLS
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "RESULT"} for call in calls]
    turns = [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    message = create_message([*MESSAGES, *turns])
    assert (message.content[0].text, message.stop_reason) == ("It is four.", "end_turn")


def test_anthropic_stop_sequence_and_token_count(server):
    body = {"model": "llama", "messages": MESSAGES, "system": "Be brief.", "stop_sequences": ["see", "never"]}
    _, message = server.fetch_json("/v1/messages", body)
    assert message["content"][-1] == {"type": "text", "text": "Let me "}
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "see")
    n_input = message["usage"]["input_tokens"] + message["usage"]["cache_read_input_tokens"]
    assert server.fetch_json("/v1/messages/count_tokens", body) == (200, {"input_tokens": n_input})


def test_truncated_call_is_not_in_the_output(server):
    tools = [{"type": "function", "name": "find"}]
    _, response = server.fetch_json(
        "/v1/responses", {"model": "llama", "input": "a", "tools": tools, "max_output_tokens": 240}
    )
    assert (response["status"], [item["type"] for item in response["output"]]) == (
        "incomplete",
        ["reasoning", "message", "message"],
    )
    body = {"model": "llama", "messages": MESSAGES, "tools": ANTHROPIC_TOOLS, "max_tokens": 240}
    _, message = server.fetch_json("/v1/messages", body)
    assert (message["stop_reason"], [block["type"] for block in message["content"]]) == (
        "max_tokens",
        ["thinking", "text", "text"],
    )


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/responses", {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
        ("/v1/responses", {"input": "a", "tools": [{"type": "web_search"}]}, "tools.0.type"),
        ("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
    ],
)
def test_unsupported_request_gets_400(server, path, body, cause):
    status, response = server.fetch_json(path, body | {"model": "llama"})
    assert status == 400 and cause in response["error"]["message"]


def test_api_key_in_anthropic_header(models):
    with run_server({"llama": models["llama"]}, api_key="secret") as server:
        statuses = [server.fetch_json("/v1/models", headers={"x-api-key": key})[0] for key in ("secret", "other")]
    assert statuses == [200, 401]


def test_long_arguments_are_streamed_in_fragments(client, monkeypatch):
    monkeypatch.setattr("ov_frontend.serve.worker._PUBLISH_INTERVAL_SECONDS", 0)
    chunks = client.chat.completions.create(model="llama", messages=MESSAGES, tools=TOOLS, stream=True)
    first, *fragments = (call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or () if not call.index)
    assert (first.function.name, len(first.id)) == ("find", 9)
    assert len(fragments) > 2 and not any(call.id or call.function.name for call in fragments)
