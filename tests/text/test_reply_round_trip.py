"""Renders an assistant turn with each of llama.cpp's templates, and parses it."""

import json
import re
from itertools import product, takewhile

from op_table.errors import Error
from ov_frontend.text.chat.dialects import adapt_variables, ignores_tools
from ov_frontend.text.chat.replies.reply_format import ReplyFormat, ReplyStart
from ov_frontend.text.chat.sandbox import render_template
from tests.text.replies import create_tokenizer, parse_reply

REASONING, TEXT = "Add them.", "It is four."
CALLS = [("find", {"key": "12 é\n b", "n": 7}), ("set-row", {"row": {"x": [True, "y"]}})]
PROPERTIES = {
    "key": {"type": "string", "description": "A key"},
    "n": {"type": "integer", "description": "A count"},
    "row": {"type": "object", "description": "A row", "additionalProperties": {"type": "array", "items": {}}},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": name, "parameters": PARAMETERS}} for name, _ in CALLS
]
# The tokens at which generation ends.
END_TOKEN = re.compile(
    r"<\|return\|>|<turn\|>|"
    r"<EOS>|<\|(ifm\|)?im_end\|>|<\|eo[tm]_id\|>|<\|eot\|>|<\|end_of_(text|msg)\|>|<｜end▁of▁sentence｜>|<seed:eos>|\[e~\["
    r"|<\|END_OF_TURN_TOKEN\|>|<end_of_(turn|sentence)>|<sep>|</assistant>|<｜hy_eos|<\|role_end\|>|<\|tool_response>"
    r"|<\|content_model_end_sampling\|>|<\|calls\|>|<\|START_OF_TURN_TOKEN\|>"
    r"|<\|message_sep\|>\n\n$|<SPECIAL_12>\n\n$|\n<\|end\|>\n|<\|end\|>\n"
)
# These templates render a turn in a way that their models do not generate it.
EXPECTED_FAILURES = {"NVIDIA-Nemotron-Nano-v2", "Qwen3-ASR"}


def render_chat(source, *messages):
    variables = {"messages": [{"role": "user", "content": "Why?"}, *messages], "tools": TOOLS}
    variables |= {"add_generation_prompt": not messages, "enable_thinking": True, "reasoning_effort": "high"}
    variables = json.loads(json.dumps(variables))
    adapt_variables(source, variables)
    return render_template(source, {"bos_token": "", "eos_token": "<EOS>"} | variables)


def render_turn(source, prompt, text, call_count):
    """Return an assistant turn up to its end token, or None if the template cannot keep its parts apart."""
    calls = [
        {"id": f"call0000{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(CALLS[:call_count])
    ]
    message = {"role": "assistant", "content": text, "reasoning_content": REASONING}
    try:
        chat = render_chat(source, message | ({"tool_calls": calls} if calls else {}))
    except Error:
        return None
    length = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(prompt, chat, strict=False))))
    tag_start = chat.rfind("<", 0, length)
    if length < len(prompt) and ">" not in chat[tag_start:length]:
        length = tag_start
    turn = END_TOKEN.split(chat[length:].removeprefix("<|CHATBOT_TOKEN|>"))[0]
    return None if f"{REASONING}\n\n{TEXT}" in turn else turn


def render_turns(source, prompt):
    """Return a turn with reasoning, text and calls or, if the template has none, separate turns."""
    if (turn := render_turn(source, prompt, TEXT, 2)) and TEXT in turn:
        return [turn]
    return [
        render_turn(source, prompt, "", 2) or render_turn(source, prompt, "", 1),
        render_turn(source, prompt, TEXT, 0),
    ]


def test_turn_rendered_by_each_real_template_is_parsed(peers):
    failures = {}
    paths = [path for path in peers.glob("llama-src/*/*/models/templates/*.jinja") if not path.stem.endswith("-tts")]
    for path in paths:
        source = path.read_text("utf-8")
        prompt = render_chat(source)
        has_default_tools = ignores_tools(source)
        turns = render_turns(source, prompt)
        # Each tag is first a control token, if it looks like one, and then ordinary tokens.
        for turn, tokenizer in product(turns, (create_tokenizer(source + "".join(turns)), create_tokenizer())):
            prompt_ids = tokenizer.tokenize(prompt[-99:], parse_special=True)
            start = ReplyFormat(source, tokenizer).find_reply_start(prompt_ids)
            if start is ReplyStart.REASONING and REASONING not in turn and "</think>" not in turn:
                start = ReplyStart.AFTER_REASONING  # the template omits the reasoning of an earlier turn
            reasoning, text, calls = parse_reply(
                source, turn, start, tokenizer=tokenizer, has_default_tools=has_default_tools
            )
            expected_calls = [call for call in CALLS if call[0] in turn]
            if (reasoning, text.strip(), calls) != (
                REASONING * (REASONING in turn),
                TEXT * (TEXT in turn),
                expected_calls,
            ):
                failures[path.stem] = turn, reasoning, text, calls
    assert len(paths) > 70
    assert failures.keys() == EXPECTED_FAILURES, repr(failures)
