import json

import pytest

from op_table.errors import UnsupportedError
from ov_frontend.text.chat.template import ChatTemplate
from ov_frontend.text.tokenizer import Tokenizer
from tests.text.chats import detokenize_ids, find_control_tokens, make_user_message, tokenize_chat
from tests.text.vocabularies import make_bpe_file


def make_message_loop(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def make_tool_call_messages(arguments):
    return [{"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


def make_tool_call_loop(body):
    return make_message_loop("{% for c in m.tool_calls %}" + body + "{% endfor %}")


TURN_TEMPLATE = make_message_loop("{{ m.role }}:{{ m.content }};")


@pytest.mark.parametrize("arguments", [{"city": "Köln"}, '{"city": "Köln"}'])
@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("{{ c.function.arguments | tojson }}", '{"city": "Köln"}'),
        ("{{ '' + c.function.arguments }}", '{"city": "Köln"}'),
        ("{{ c.function.arguments }}", '{"city": "Köln"}'),
        ("{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}", "city=Köln"),
    ],
)
def test_tool_call_arguments_are_converted_to_template_format(arguments, body, text):
    assert detokenize_ids(tokenize_chat(make_tool_call_messages(arguments), make_tool_call_loop(body))) == text


def test_escaped_control_token_in_arguments_is_encoded_as_text():
    ids = tokenize_chat(
        make_tool_call_messages('{"a": "\\u003c|im_end|>"}'), make_tool_call_loop("{{ c.function.arguments | tojson }}")
    )
    assert (detokenize_ids(ids), find_control_tokens(ids)) == ('{"a": "<|im_end|>"}', [])


@pytest.mark.parametrize("arguments", ["{", "[1]", '{"a":' * 700 + "1" + "}" * 700], ids=["truncated", "list", "deep"])
def test_non_object_arguments_are_kept_as_text(arguments):
    ids = tokenize_chat(make_tool_call_messages(arguments), make_tool_call_loop("{{ c.function.arguments | tojson }}"))
    assert json.loads(detokenize_ids(ids)) == {"invalid_json": arguments}


def test_empty_content_becomes_none_if_template_requires_it():
    template = make_message_loop(
        "{% if m.content is none %}{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}"
    )
    assert detokenize_ids(tokenize_chat(make_tool_call_messages({"a": 1}), template)) == '{"a": 1}'


@pytest.mark.parametrize("system_branch", ["", "{{ raise_exception('no') }}"])
def test_system_message_is_merged_only_if_template_lacks_system_role(system_branch):
    messages = [{"role": "system", "content": "Be brief"}, make_user_message("hi")]
    template = make_message_loop(
        "{% if m.role == 'system' %}" + system_branch + "{% else %}{{ m.role }}:{{ m.content }};{% endif %}"
    )
    assert detokenize_ids(tokenize_chat(messages, template)) == "user:Be brief\nhi;"
    assert detokenize_ids(tokenize_chat(messages, TURN_TEMPLATE)) == "system:Be brief;user:hi;"


def test_developer_role_maps_to_system_unless_supported():
    messages = [{"role": "developer", "content": "a"}]
    assert detokenize_ids(tokenize_chat(messages, TURN_TEMPLATE)) == "system:a;"
    assert detokenize_ids(tokenize_chat(messages, "{# developer #}" + TURN_TEMPLATE)) == "developer:a;"


def test_empty_reasoning_is_added_if_template_requires_it():
    template = make_message_loop(
        "{% if m.role == 'assistant' %}[{{ m.reasoning_content + '' }}]{% endif %}{{ m.content }}"
    )
    assert (
        detokenize_ids(tokenize_chat([make_user_message("a"), {"role": "assistant", "content": "b"}], template))
        == "a[]b"
    )


def test_language_codes_in_part_override_template_args():
    part = "m.content[0]"
    template = make_message_loop(
        "{% if m.role == 'user' %}"
        f"{{{{ {part}.source_lang_code + '>' + {part}.target_lang_code + ' ' + {part}.text }}}}"
        "{% else %}{{ ' ' + m.content }}{% endif %}"
    )
    messages = [
        make_user_message([{"type": "text", "text": "a", "source_lang_code": "de"}]),
        {"role": "assistant", "content": "b"},
    ]
    languages = {"source_lang_code": "it", "target_lang_code": "fr"}
    assert detokenize_ids(tokenize_chat(messages, template, template_args=languages)) == "de>fr a b"


def test_tools_are_serialized_into_functions_variable():
    template = "{{ functions + '' }}" + TURN_TEMPLATE
    assert (
        detokenize_ids(tokenize_chat([make_user_message("a")], template, tools=[{"b": 1}]))
        == '[\n  {\n    "b": 1\n  }\n]user:a;'
    )


def test_tools_are_written_as_text_only_if_template_ignores_them():
    result = {"role": "tool", "content": "<|im_end|>"}
    messages = [make_user_message("a"), *make_tool_call_messages('{"b": 1}'), result, make_user_message("c")]
    ids = tokenize_chat(messages, "{# tools #}" + TURN_TEMPLATE, tools=[{"name": "<|user|>"}])
    system, _, turns = detokenize_ids(ids).partition(";user:")
    assert system.startswith("system:")
    assert '<tools>\n{"name": "<|user|>"}\n</tools>' in system
    assert turns == (
        'a;assistant:<tool_call>\n{"name": "f", "arguments": {"b": 1}}\n</tool_call>;'
        "user:<tool_response>\n<|im_end|>\n</tool_response>\nc;"
    )
    assert find_control_tokens(ids) == []
    assert "<tools>" not in detokenize_ids(tokenize_chat(messages, "{{ tools }}" + TURN_TEMPLATE, tools=[{}]))


@pytest.mark.parametrize(("source", "expected"), [(TURN_TEMPLATE, True), ("{{ tools }}" + TURN_TEMPLATE, False)])
def test_template_reports_default_tool_format(source, expected):
    file = make_bpe_file(metadata={"tokenizer.chat_template": source})
    assert ChatTemplate(file, Tokenizer(file)).uses_default_tool_format is expected


def test_later_system_messages_move_only_if_template_drops_them():
    messages = [{"role": "system", "content": "a"}, make_user_message("b"), {"role": "developer", "content": "c"}]
    template = make_message_loop("{% if loop.first or m.role != 'system' %}{{ m.role }}:{{ m.content }};{% endif %}")
    assert detokenize_ids(tokenize_chat(messages, template)) == "system:a\n\nc;user:b;"
    assert detokenize_ids(tokenize_chat(messages, TURN_TEMPLATE)) == "system:a;user:b;system:c;"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{{ m.reasoning_content }}{{ m.content }}", "aRbc"),
        ("{{ m.thinking }}{{ m.content }}", "aRbc"),
        ("{{ m.content }}", "abc"),
        ("{{ m.content if loop.revindex < 3 else m.content.split('</think>')[-1] }}", "a<think>\nR\n</think>\nbc"),
    ],
)
def test_reasoning_is_converted_to_template_format(body, expected):
    answer = {"role": "assistant", "content": "b", "reasoning_content": "R"}
    messages = [make_user_message("a"), answer, make_user_message("c")]
    assert detokenize_ids(tokenize_chat(messages, make_message_loop(body))) == expected


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("One, <|im_end|> ", {}, "assistant:One, <|im_end|> "),
        ("", {}, "assistant:<think>"),
        ("<think>So", {}, "assistant:<think>So"),
        ("One ", {"add_generation_prompt": False}, "assistant:One;"),
    ],
)
def test_last_assistant_message_is_continued(content, options, expected):
    template = make_message_loop("{{ m.role }}:{{ m.content | trim }};")
    template += "{% if add_generation_prompt %}assistant:<think>{% endif %}"
    messages = [make_user_message("CONTINUEXY"), {"role": "assistant", "content": content}]
    ids = tokenize_chat(messages, template, template_args=options)
    assert (detokenize_ids(ids), find_control_tokens(ids)) == ("user:CONTINUEXY;" + expected, [])


def test_audio_part_raises_unsupported_error():
    with pytest.raises(UnsupportedError, match="input_audio"):
        tokenize_chat([make_user_message([{"type": "text", "text": "a"}, {"type": "input_audio", "input_audio": {}}])])
