"""Renders chats with each of llama.cpp's templates."""

import pytest

from ov_frontend.text.chat.template import ChatTemplate
from ov_frontend.text.tokenizer import Tokenizer
from tests.text.vocabularies import make_bpe_file

TOKENIZER = Tokenizer(make_bpe_file())
TOOLS = [
    {"type": "function", "function": {"name": "TOOL1"}},
    {"type": "function", "function": {"name": "TOOL2", "parameters": {"properties": {"key": {"type": "string"}}}}},
]
# These read the tools, but expect earlier calls in the content, in markup that they do not show.
TEMPLATES_WITHOUT_CALLS = {"LFM2-8B-A1B", "LFM2.5-Instruct", "ibm-granite-granite-3.3-2B-Instruct"}


@pytest.fixture
def sources(peers):
    paths = (peers / "llama-src/vendor/llama.cpp/models/templates").glob("*.jinja")
    sources = {path.stem: path.read_text("utf-8") for path in paths if not path.stem.endswith("-tts")}
    assert sources
    return sources


def make_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def make_call_messages(*arguments, content="", **fields):
    calls = [
        {"id": f"call_{index}", "type": "function", "function": {"name": "TOOL2", "arguments": text}}
        for index, text in enumerate(arguments)
    ]
    results = [make_message("tool", f"RESULT{index}", tool_call_id=call["id"]) for index, call in enumerate(calls)]
    return [make_message("user", "USER1"), make_message("assistant", content, tool_calls=calls, **fields), *results]


def render_prompt(source, messages, **options):
    ids = ChatTemplate(make_bpe_file(), TOKENIZER).tokenize_messages(messages, chat_template=source, **options)
    return TOKENIZER.detokenize(ids)


def find_missing_texts(prompt, texts):
    return [text for text in texts.split() if text not in prompt]


def test_every_template_renders_a_tool_loop(sources):
    messages = [
        make_message("system", "SYSTEM1"),
        make_message("developer", "SYSTEM2"),
        *make_call_messages('{"key": "VALUE1"}', '{"key": "VALUE2', content="So", reasoning_content="Hm"),
        make_message("system", "SYSTEM3"),
        make_message("assistant", "One, "),
    ]
    for name, source in sources.items():
        prompt = render_prompt(source, messages, tools=TOOLS)
        missing = find_missing_texts(prompt, "SYSTEM1 SYSTEM2 SYSTEM3 USER1 TOOL1 VALUE1 VALUE2 RESULT0 RESULT1")
        assert missing == (["VALUE1", "VALUE2"] if name in TEMPLATES_WITHOUT_CALLS else []), name
        assert prompt.endswith("One, "), name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Qwen3.5-4B", "<think>\nTHOUGHT\n</think>"),
        ("openai-gpt-oss-120b", "<|channel|>analysis<|message|>THOUGHT\n\nCONTENT<|end|>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]THOUGHT[/THINK]CONTENT"),
        ("LFM2.5-8B-A1B", "<think>THOUGHT</think>"),
    ],
)
def test_reasoning_of_current_turn_is_rendered(sources, name, expected):
    messages = make_call_messages("{}", content="CONTENT", reasoning_content="THOUGHT")
    assert expected in render_prompt(sources[name], messages, tools=TOOLS)


def test_gemma_turn_stays_open_after_result(sources):
    messages = make_call_messages("{}", content="CONTENT")
    prompt = render_prompt(sources["google-gemma-4-31B-it"], messages, tools=TOOLS)
    assert prompt.endswith("<tool_response|>")
    assert "CONTENT" in prompt
    messages += [make_message("assistant", "ANSWER"), make_message("user", "USER2")]
    assert "<tool_response|>CONTENT\n\nANSWER<turn|>" in render_prompt(sources["google-gemma-4-31B-it"], messages)
