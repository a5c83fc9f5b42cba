"""Chat requests whose logits come from a script, so that they need no model."""

import jsonschema
import pytest
from gguf import TokenType

from op_table.errors import InputError
from ov_frontend.runtime.generation.request_factory import RequestFactory
from ov_frontend.text.chat.reasoning_effort import build_effort_variables
from ov_frontend.text.chat.tools import build_forced_call_schema
from ov_frontend.text.tokenizer import Tokenizer
from tests.support.scripted import create_scripted_logits
from tests.text.replies import TOOLS
from tests.text.vocabularies import make_bpe_file

HARMONY_TOKENS = ["<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|return|>", "<|call|>"]
FILE = make_bpe_file(dict.fromkeys(HARMONY_TOKENS, TokenType.CONTROL))
TOKENIZER = Tokenizer(FILE)
N_VOCAB = len(TOKENIZER.vocabulary.tokens)
FACTORY = RequestFactory(FILE, TOKENIZER, N_VOCAB, 4096, None)

TURNS = "{% for m in messages %}{{ m.content }}{% endfor %}{{ tools | tojson if tools }}"
OPTIONAL_REASONING = TURNS + "{# <think> #}:"
OPENED_REASONING = TURNS + "<think>\n"
HARMONY = TURNS + "{# <|channel|> #}<|start|>assistant"
ANALYSIS = "<|channel|>analysis<|message|>Add them.<|end|><|start|>assistant"
REASONING_PREFIXES = [
    (OPTIONAL_REASONING, "<think>Add them.</think>"),
    (OPENED_REASONING, "Add them.\n</think>\n\n"),
    (HARMONY, f"{ANALYSIS}<|channel|>final<|message|>"),
]
CALL_JSON = '{"name": "find", "arguments": {"key": "a"}}'
CALL_TEXT = f"<tool_call>{CALL_JSON}</tool_call>"
OBJECT = {"type": "object"}


def create_request(template, **options):
    options = {"chat_template": template, "temperature": 0, "max_tokens": 200} | options
    return FACTORY.create_request([{"role": "user", "content": "Why?"}], options, True, False)


def generate_reply(template, script, **options):
    request = create_request(template, **options)
    token_ids = TOKENIZER.tokenize(script, add_special=False, parse_special=True)
    while not request.finish_reason:
        request.sample_next_token(create_scripted_logits(request, token_ids, TOKENIZER.eos, N_VOCAB))
    return request.create_reply()


def list_calls(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


@pytest.mark.parametrize(("template", "prefix"), REASONING_PREFIXES)
def test_schema_applies_after_reasoning(template, prefix):
    text = '{"a": "<think> <tool_call>"}'
    reply = generate_reply(template, prefix + text, response_format=OBJECT)
    assert (reply.reasoning, reply.text) == ("Add them.", text)
    reply = generate_reply(template, prefix + "Four.", response_format=OBJECT)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Add them.", "{}", "stop")


@pytest.mark.parametrize(("template", "prefix"), REASONING_PREFIXES)
def test_forced_call_follows_reasoning(template, prefix):
    reply = generate_reply(template, prefix + CALL_JSON, tools=TOOLS, tool_choice="required")
    assert (reply.reasoning, reply.text, list_calls(reply)) == ("Add them.", "", [("find", {"key": "a"})])


def test_grammar_applies_after_reasoning():
    reply = generate_reply(OPENED_REASONING, "Add them.</think>\n\nyes, four", grammar='root ::= "yes" | "no"')
    assert (reply.reasoning, reply.text) == ("Add them.", "yes")


def test_constrained_reply_may_omit_reasoning_but_not_end_in_it():
    assert generate_reply(OPTIONAL_REASONING, "Four.", response_format=OBJECT).text == "{}"
    assert generate_reply(OPENED_REASONING, "Add them.", response_format=OBJECT).finish_reason == "length"


@pytest.mark.parametrize(
    ("template", "script"),
    [
        (OPENED_REASONING, f"Add them.</think>\n\n{CALL_TEXT}"),
        (HARMONY, f'{ANALYSIS}<|channel|>commentary to=functions.find<|message|>{{"key": "a"}}'),
    ],
)
def test_schema_does_not_prevent_a_call(template, script):
    reply = generate_reply(template, script, tools=TOOLS, response_format=OBJECT)
    assert (reply.text, list_calls(reply)) == ("", [("find", {"key": "a"})])


def test_forced_call_has_only_declared_arguments():
    row = {"type": "object", "properties": {"n": {"type": "integer"}}}
    schemas = {"a": {}, "b": {"properties": {"row": {"$ref": "#/$defs/Row"}, "any": OBJECT}, "$defs": {"Row": row}}}
    is_valid = jsonschema.Draft202012Validator(build_forced_call_schema("required", schemas)).is_valid
    assert is_valid({"name": "b", "arguments": {"row": {"n": 1}, "any": {"x": 1}}})
    for name, arguments in (("a", {"x": 1}), ("b", {"x": 1}), ("b", {"row": {"x": 1}})):
        assert not is_valid({"name": name, "arguments": arguments})


def test_reply_message_has_the_openai_format():
    reply = generate_reply(OPENED_REASONING, f"Not {CALL_TEXT}.</think>{CALL_TEXT}", tools=TOOLS)
    function = {"name": "find", "arguments": '{"key": "a"}'}
    assert reply.message == {
        "role": "assistant",
        "content": None,
        "reasoning_content": f"Not {CALL_TEXT}.",
        "tool_calls": [{"id": reply.tool_calls[0].id, "type": "function", "function": function}],
    }


def test_tool_options():
    assert len(generate_reply(OPTIONAL_REASONING, CALL_TEXT * 2, tools=TOOLS).tool_calls) == 2
    assert (
        len(generate_reply(OPTIONAL_REASONING, CALL_TEXT * 2, tools=TOOLS, parallel_tool_calls=False).tool_calls) == 1
    )
    assert generate_reply(OPTIONAL_REASONING, CALL_TEXT, tools=TOOLS, tool_choice="none").text == CALL_TEXT


def test_stop_string_keeps_the_order_of_text_and_tags():
    script = f"{ANALYSIS}<|channel|>final<|message|>Four.!"
    reply = generate_reply(HARMONY, script, stop=[".!"])
    assert (reply.reasoning, reply.text) == ("Add them.", "Four")
    assert generate_reply(HARMONY, script, stop=["<|end|>"]).text == ""


def test_effort_none_closes_reasoning_that_the_template_opens():
    request = create_request(OPENED_REASONING, reasoning_effort="none")
    assert TOKENIZER.detokenize(request.token_ids).endswith("Why?<think></think>")
    assert generate_reply(OPENED_REASONING, "\n\nFour.", reasoning_effort="none").text == "Four."


@pytest.mark.parametrize(
    ("effort", "source", "levels", "expected"),
    [
        ("none", "enable_thinking", (), {"enable_thinking": False}),
        ("high", "thinking", (), {"thinking": True}),
        ("none", "reasoning_effort", ("low", "medium", "high"), {"reasoning_effort": "low"}),
        ("minimal", "reasoning_effort", ("no_think", "low", "high"), {"reasoning_effort": "low"}),
        ("none", "reasoning_effort", ("no_think", "low", "high"), {"reasoning_effort": "no_think"}),
    ],
)
def test_effort_variables(effort, source, levels, expected):
    assert build_effort_variables(effort, source, levels) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reasoning_effort": "some"}, "reasoning_effort must be one of"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "erase"}}}, "not in tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": [{"type": "function"}]}, r"tools\[0\]"),
    ],
)
def test_invalid_option_raises_input_error(options, message):
    with pytest.raises(InputError, match=message):
        create_request(OPTIONAL_REASONING, **options)


def test_schema_allows_compact_json():
    text = '{"a":4,"b":5}'
    assert generate_reply(OPTIONAL_REASONING, text, response_format=OBJECT).text == text
