import json
import random

import pytest

from ov_frontend.text.chat.replies.argument_types import ValueSchema
from ov_frontend.text.chat.replies.reply_format import ReplyFormat, ReplyStart
from tests.text.replies import SCHEMAS, STRING, create_tokenizer, parse_reply, run_parser

ARGUMENTS = '{"key": "12", "n": 3}'
CALL = "find", {"key": "12", "n": 3}
HERMES = "<think> <tool_call>"
HERMES_CALL = f'<tool_call>\n{{"name": "find", "arguments": {ARGUMENTS}}}\n</tool_call>'
QWEN = "<think> <parameter="
MINIMAX = "]<]minimax[>["
# A call's text also serves as its template's source, which only needs to contain the format's tags.
CALL_TEXTS = [
    HERMES_CALL,
    f'<tool_call>{{"arguments": {json.dumps(ARGUMENTS)}, "name": "find"}}</tool_call>',
    f'[TOOL_CALLS][{{"name": "find", "arguments": {ARGUMENTS}, "id": "call00001"}}]',
    f"[TOOL_CALLS]find[ARGS]{ARGUMENTS}",
    f"<function=find>{ARGUMENTS}</function>",
    f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>find<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    f"<|tool_calls_section_begin|><|tool_call_begin|>functions.find:0<|tool_call_argument_begin|>{ARGUMENTS}",
    f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{ARGUMENTS}",
    "<tool_call>\n<function=find>\n<parameter=key>\n12\n</parameter>\n<parameter=n>\n3\n</parameter>\n</function>\n"
    "</tool_call>",
    "<tool_call>find<arg_key>key</arg_key><arg_value>12</arg_value><arg_key>n</arg_key><arg_value>3</arg_value>"
    "</tool_call>",
    '<minimax:tool_call><invoke name="find"><parameter name="key">12</parameter><parameter name="n">3</parameter>'
    "</invoke></minimax:tool_call>",
    MINIMAX.join(["", "<tool_call>", '<invoke name="find">', "<key>12", "</key>", "<n>3", "</n>", "</invoke>"]),
    '<function name="find"><param name="key"><![CDATA[12]]></param><param name="n">3</param></function>',
    "<|tool_call_start|>[find(key='12', n=3)]<|tool_call_end|>",
    '<|tool_call>call:find{key:<|"|>12<|"|>,n:3}<tool_call|>',
]
REASONING_TAGS = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]


def format_qwen_call(**arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=find>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize("call_text", CALL_TEXTS)
def test_each_call_format_is_parsed(call_text):
    reply = f"Let me see.\n{call_text}{call_text}Done."
    assert parse_reply(call_text, reply) == ("", "Let me see.\nDone.", [CALL, CALL])


@pytest.mark.parametrize(("start", "end"), REASONING_TAGS)
def test_reasoning_is_separate_from_text(start, end):
    assert parse_reply(start, f"{start} Add them.\n{end}\n\n  Four. ") == ("Add them.", "  Four. ", [])
    assert parse_reply(start, f"Add them.{end}Four.", ReplyStart.REASONING) == ("Add them.", "Four.", [])
    assert parse_reply(start, f"{start}Add") == ("Add", "", [])


@pytest.mark.parametrize(
    "text",
    [
        " a < b <tool\n",
        "Models write <think> and </think>.",
        f'{{"name": "find", "arguments": {ARGUMENTS}}}',
        f"<function=find>{ARGUMENTS}</function>",
        HERMES_CALL[:40],
        HERMES_CALL.replace("find", "erase"),
        HERMES_CALL.replace("3", "NaN"),
        HERMES_CALL.replace("12", "\\ud800"),
        HERMES_CALL.replace("3", "[" * 1000),
    ],
    ids=lambda text: text[:40],
)
def test_text_that_is_not_a_call_in_the_template_format_is_unchanged(text):
    assert parse_reply(HERMES, text) == ("", text, [])


def test_call_is_text_without_tools():
    assert parse_reply(HERMES, HERMES_CALL, schemas={}) == ("", HERMES_CALL, [])


def test_bare_json_is_a_call_only_with_arguments_and_before_the_text():
    source = "<|start_header_id|>ipython"
    call_text = f'{{"name": "find", "parameters": {ARGUMENTS}}}'
    assert parse_reply(source, call_text) == ("", "", [CALL])
    for text in (f"Like {call_text}", '{"name": "find"}', '{"name": "find", "price": 3, "parameters": {}}'):
        assert parse_reply(source, text) == ("", text, [])


def test_ordinary_tokens_do_not_match_a_control_token():
    text = f"[TOOL_CALLS]find[ARGS]{ARGUMENTS}"
    assert parse_reply(text, list(text.encode()), tokenizer=create_tokenizer(text)) == ("", text, [])


def test_call_quoted_in_a_truncated_argument_is_not_made():
    text = f"<tool_call>\n<function=find>\n<parameter=key>\nWrite {HERMES_CALL} to"
    assert parse_reply(QWEN, text) == ("", text, [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('<|tool_call>call:find{row:{Unit price:1,a:[<|"|>"\\<|"|>]}}', {"row": {"Unit price": 1, "a": ['"\\']}}),
        (r"<|tool_call_start|>[find(a=true, b=None, key='it\'s \d\x41')]", {"a": True, "b": None, "key": "it's \\dA"}),
        ('<tool_call>{"name": "find", "arguments": {"key": "\\ud83d\\ude00\n"}}', {"key": "😀\n"}),
        ('<tool_call>{"name": "find"}', {}),
        (format_qwen_call(key="\n a</parameter>b\n"), {"key": "\n a</parameter>b\n"}),
        (format_qwen_call(key=""), {"key": ""}),
    ],
)
def test_argument_values(text, expected):
    assert parse_reply(text, text) == ("", "", [("find", expected)])


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"$ref": "#/$defs/Id"}, "123", "123"),
        ({"$ref": "#/$defs/Cycle"}, "123", "123"),
        ({"enum": ["1.10", 2]}, "1.10", "1.10"),
        ({"enum": ["1.10", 2]}, "2", 2),
        ({"oneOf": [STRING, {"type": "null"}]}, "123", "123"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "null", None),
        ({"type": ["string", "integer"]}, "1.10", "1.10"),
        ({"type": "object"}, "{'a': True}", {"a": True}),
        ({"type": "number"}, "NaN", "NaN"),
        ({}, "[1]", [1]),
    ],
)
def test_tagged_argument_takes_its_schema_type(schema, text, expected):
    definitions = {"Id": STRING, "Cycle": {"anyOf": [{"$ref": "#/$defs/Cycle"}, STRING]}}
    root = {"properties": {"value": schema}, "$defs": definitions}
    assert ValueSchema(root, root).get_property("value").convert_text(text) == expected
    assert parse_reply(QWEN, format_qwen_call(value=text), schemas={"find": root})[2] == [("find", {"value": expected})]


def test_long_arguments_are_published_early_but_never_as_valid_json():
    tokenizer = create_tokenizer()
    text = format_qwen_call(key="a" * 300).partition("</function>")[0]
    parser = run_parser(ReplyFormat(QWEN, tokenizer), tokenizer, text.encode(), ReplyStart.TURN, SCHEMAS)
    arguments = "".join(delta.text for delta in parser.deltas if delta.type == "arguments")
    assert arguments.startswith('{"key": "' + "a" * 299) and not arguments.endswith("}")
    assert (parser.tool_calls, parser.join_deltas("text")) == ([], text)


@pytest.mark.parametrize(
    ("prompt", "continued_text", "expected"),
    [
        ("user: <think>\nassistant:", "", ReplyStart.TURN),
        ("assistant: <think>\n", "", ReplyStart.REASONING),
        ("assistant: <think>\n\n</think>\n\n", "", ReplyStart.AFTER_REASONING),
        ("assistant: <think>Hmm, ", "<think>Hmm, ", ReplyStart.REASONING),
        ("assistant: <think>a</think>One,", "<think>a</think>One,", ReplyStart.CONTINUATION),
    ],
)
def test_prompt_determines_the_reply_start(prompt, continued_text, expected):
    tokenizer = create_tokenizer()
    assert ReplyFormat(HERMES, tokenizer).find_reply_start(tokenizer.tokenize(prompt), continued_text) is expected


@pytest.mark.parametrize("call_text", CALL_TEXTS)
def test_random_replies_lose_no_text_and_make_no_call_from_reasoning(call_text):
    rng = random.Random(call_text)
    start, end = REASONING_TAGS[-1] if "<|channel|>" in call_text else rng.choice(REASONING_TAGS[:-1])
    end = end.partition("<|channel|>")[0]
    source = start + call_text
    tokenizer = create_tokenizer(source + end + "<|call|><|return|>")
    fragments = ["é", "😀", " ", "\n", "<", "[", "{", "}", '"', "</think", ARGUMENTS, call_text[:-25].split()[0][:9]]

    def create_text():
        return "".join(["¡", *rng.choices(fragments, k=rng.randrange(6)), "¿"])

    def encode_text(text, parse_special):
        return tokenizer.tokenize(text, add_special=False, parse_special=parse_special)

    for _ in range(20):
        thoughts = [create_text(), create_text()]
        texts = [create_text() for _ in range(rng.randrange(1, 4))]
        token_ids = encode_text(start, True) + encode_text(thoughts[0], False) + encode_text(call_text, True)
        token_ids += encode_text(thoughts[1], False) + encode_text(end, True) + encode_text(texts[0], False)
        for text in texts[1:]:
            token_ids += encode_text(call_text, True) + encode_text(text, False)
        reasoning, text, calls = parse_reply(source, token_ids, tokenizer=tokenizer)
        assert reasoning.startswith(thoughts[0]) and reasoning.endswith(thoughts[1])
        assert (text, calls) == ("".join(texts), [CALL] * (len(texts) - 1))


@pytest.mark.parametrize("call_text", CALL_TEXTS)
def test_truncated_call_is_made_or_returned_as_text(call_text):
    tokenizer = create_tokenizer()
    for length in range(1, len(call_text), 3):
        text = call_text[:length]
        assert parse_reply(call_text, text, tokenizer=tokenizer) in (("", text, []), ("", "", [CALL]))
