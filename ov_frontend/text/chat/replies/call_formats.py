"""The tool call formats of chat templates. `scanner.py` describes the patterns."""

from dataclasses import dataclass, replace

from ov_frontend.text.chat.replies.arguments import (
    ArgumentSyntax,
    ElementArguments,
    NamedObjectArguments,
    ObjectArguments,
    TaggedArguments,
)


@dataclass(frozen=True)
class CallFormat:
    """A section of one or more calls. The tags after a call's arguments are optional."""

    start: str
    arguments: ArgumentSyntax
    end: str = ""
    section_start: str = ""
    separator: str = ""
    section_end: str = ""
    is_anchored: bool = False  # whether it is recognized only before a message's text

    @property
    def first_pattern(self) -> str:
        return f"{self.section_start} {self.start}".lstrip()


_OBJECT = ObjectArguments()
_NAMED_OBJECT = NamedObjectArguments()
_STRICT_OBJECT = NamedObjectArguments(is_strict=True)

HERMES = CallFormat("<tool_call> {", _NAMED_OBJECT, "</tool_call>")
BARE_JSON = CallFormat("{", _STRICT_OBJECT, is_anchored=True)


def _create_list_format(start: str, end: str = "") -> CallFormat:
    return CallFormat("{", _NAMED_OBJECT, section_start=f"{start} [", separator=",", section_end=f"] {end}".rstrip())


def _create_key_value_format(namespace: str = "", suffix: str = "", name_end: str = "") -> CallFormat:
    def format_tag(name: str, slash: str = "") -> str:
        return f"<{slash}{namespace}{name}{suffix}>"

    key = f"{format_tag('arg_key')}$key{format_tag('arg_key', '/')}"
    value_type = f"{format_tag('arg_type')}$type{format_tag('arg_type', '/')}"
    value_starts = f"{key} {format_tag('arg_value')}", f"{key} {value_type} {format_tag('arg_value')}"
    arguments = TaggedArguments(value_starts, format_tag("arg_value", "/"), format_tag("tool_call", "/"))
    call_format = CallFormat(f"{format_tag('tool_call')} $name {name_end}".rstrip(), arguments)
    if not (namespace or suffix):
        return call_format
    return replace(call_format, section_start=format_tag("tool_calls"), section_end=format_tag("tool_calls", "/"))


def _create_invoke_format(namespace: str, section: str, attribute: str = "") -> CallFormat:
    value_start = f'<{namespace}parameter name="$key"{attribute}>'
    arguments = TaggedArguments((value_start,), f"</{namespace}parameter>", f"</{namespace}invoke>")
    start = f'<{namespace}invoke name="$name">'
    return CallFormat(start, arguments, section_start=f"<{section}>", section_end=f"</{section}>")


def _create_deepseek_format(start: str, end: str) -> CallFormat:
    return CallFormat(
        f"<｜tool▁call▁begin｜>{start} {{",
        _OBJECT,
        f"{end}<｜tool▁call▁end｜>",
        section_start="<｜tool▁calls▁begin｜>",
        section_end="<｜tool▁calls▁end｜>",
    )


_PARAMETERS = TaggedArguments(("<parameter=$key>",), "</parameter>", "</function>")
_PADDED_PARAMETERS = replace(_PARAMETERS, padding=("\n", "\n"))
_IFM = _create_key_value_format("ifm|")
_ATEM = _create_invoke_format("atem:", "atem:function_calls")
_MINIMAX_PREFIX = "]<]minimax[>["
_HARMONY_HEADERS = (
    "to=functions.$name <|channel|>$word",
    "<|channel|>commentary to=functions.$name",
    "<|channel|>$word to=functions.$name",
)

# The first entry whose key is in the template's source applies.
_FORMATS: dict[str, tuple[CallFormat, ...]] = {
    "<|channel|>": tuple(  # GPT-OSS
        CallFormat(f"{header}{content_type} <|message|> {{", _OBJECT, "<|call|>", is_anchored=True)
        for header in _HARMONY_HEADERS
        for content_type in ("", " $word", " <|constrain|> $word")
    ),
    "<atem:invoke": (replace(_ATEM, section_start=f"to=$word<|message|> {_ATEM.section_start}", is_anchored=True),),
    "<|content_invoke_tool_json|>": (  # Inkling
        CallFormat("$name<|content_invoke_tool_json|> {", _NAMED_OBJECT, is_anchored=True),
        CallFormat("<|content_invoke_tool_json|> {", _NAMED_OBJECT),
    ),
    "<|tool_call:begin|>": (  # Solar Open
        CallFormat(
            "<|tool_call:begin|>$word<|tool_call:name|>$name<|tool_call:args|> {",
            _OBJECT,
            "<|tool_call:end|>",
            section_start="<|tool_calls|>",
        ),
    ),
    "<|open|>": (  # Kimi K3
        CallFormat(
            '<|open|>call tool="$name" index="$word"<|sep|>',
            TaggedArguments(
                ('<|open|>argument key="$key" type="$type"<|sep|>',), "<|close|>argument<|sep|>", "<|close|>call<|sep|>"
            ),
            section_start="<|open|>tools<|sep|>",
            section_end="<|close|>tools<|sep|>",
        ),
    ),
    "<|tool_calls_section_begin|>": (  # Kimi K2
        CallFormat(
            "<|tool_call_begin|> functions.$name:$word <|tool_call_argument_begin|> {",
            _OBJECT,
            "<|tool_call_end|>",
            section_start="<|tool_calls_section_begin|>",
            section_end="<|tool_calls_section_end|>",
        ),
    ),
    "<|tool_call>": (  # Gemma 4
        CallFormat("<|tool_call>call:$name{", ObjectArguments(raw_quotes=('<|"|>',)), "<tool_call|>"),
    ),
    "｜DSML｜": tuple(  # DeepSeek V3.2 and V4
        _create_invoke_format("｜DSML｜", f"｜DSML｜{section}", ' string="$type"')
        for section in ("function_calls", "tool_calls")
    ),
    "<｜tool▁calls▁begin｜>": (  # DeepSeek R1 and V3.1
        _create_deepseek_format("function<｜tool▁sep｜>$name ```json", "``` "),
        _create_deepseek_format("$name<｜tool▁sep｜>", ""),
    ),
    _MINIMAX_PREFIX: (  # MiniMax M3
        CallFormat(
            f'{_MINIMAX_PREFIX}<invoke name="$name">',
            ElementArguments(_MINIMAX_PREFIX, "</invoke>"),
            section_start=f"{_MINIMAX_PREFIX}<tool_call>",
            section_end=f"{_MINIMAX_PREFIX}</tool_call>",
        ),
    ),
    "<minimax:tool_call>": (_create_invoke_format("", "minimax:tool_call"),),
    "<seed:tool_call>": (CallFormat("<seed:tool_call> <function=$name>", _PARAMETERS, "</seed:tool_call>"),),
    "<parameter=": (  # Qwen3-Coder, Qwen3.5 and Nemotron 3
        CallFormat("<function=$name>", _PADDED_PARAMETERS, section_start="<tool_call>", section_end="</tool_call>"),
        CallFormat("<function=$name>", _PADDED_PARAMETERS, section_end="</tool_call>"),
        HERMES,
    ),
    "<ifm|tool_call>": (
        _IFM,
        replace(_IFM, start="<ifm|tool_call> {", arguments=_NAMED_OBJECT, end="</ifm|tool_call>"),
    ),
    "<arg_key{}>": (_create_key_value_format(suffix=":opensource", name_end="<tool_sep:opensource>"),),  # Hy3
    "<arg_key>": (_create_key_value_format(), HERMES),  # GLM
    "<param name=": (  # MiniCPM5
        CallFormat(
            '<function name="$name">',
            TaggedArguments(('<param name="$key">',), "</param>", "</function>", ("<![CDATA[", "]]>")),
        ),
    ),
    "<tool_calls>": (  # Apriel and MiniMax M1
        _create_list_format("<tool_calls>", "</tool_calls>"),
        CallFormat("{", _NAMED_OBJECT, section_start="<tool_calls>", section_end="</tool_calls>"),
    ),
    "<tool_call>": (HERMES,),
    "[TOOL_CALLS]": (  # Mistral
        CallFormat("[TOOL_CALLS] $name[ARGS] {", _OBJECT),
        CallFormat("[TOOL_CALLS] $name[CALL_ID]$word[ARGS] {", _OBJECT),
        _create_list_format("[TOOL_CALLS]"),
    ),
    **dict.fromkeys(  # LFM2
        ("<|tool_call_start|>", "List of tools: "),
        (
            CallFormat(
                "$name(",
                ObjectArguments("=", ")"),
                section_start="<|tool_call_start|> [",
                separator=",",
                section_end="] <|tool_call_end|>",
            ),
            _create_list_format("<|tool_call_start|>", "<|tool_call_end|>"),
        ),
    ),
    "<|tools_prefix|>": (  # Apertus
        replace(
            _create_list_format("<|tools_prefix|>", "<|tools_suffix|>"),
            start='{ "$name" : {',
            arguments=_OBJECT,
            end="}",
        ),
    ),
    "<|START_ACTION|>": (_create_list_format("<|START_ACTION|>", "<|END_ACTION|>"),),  # Command R7B
    "Action:": (_create_list_format("Action: ```json", "```"),),  # Command R+
    "<TOOLCALL>": (_create_list_format("<TOOLCALL>", "</TOOLCALL>"),),  # Nemotron Nano 2
    "<|tool_call|>": (_create_list_format("<|tool_call|>"),),  # Granite 3
    "functools[": (_create_list_format("functools"),),  # FireFunction
    "<|function_call|>": (CallFormat("<|function_call|> {", _NAMED_OBJECT),),  # GigaChat 3.1
    "<|role_sep|>": (CallFormat("<|message_sep|> function call<|role_sep|> {", _NAMED_OBJECT),),  # GigaChat 3
    "<function=": (CallFormat("<function=$name> {", _OBJECT, "</function>"),),  # Functionary 3.1
    ">>>all": (CallFormat(">>>$name\n {", _OBJECT), CallFormat("$name\n {", _OBJECT, is_anchored=True)),
    "<|start_header_id|>ipython": (  # Llama 3
        replace(BARE_JSON, separator=";"),
        CallFormat("{", _NAMED_OBJECT, section_start="<|python_tag|>", separator=";"),
    ),
}


def select_call_formats(template_source: str) -> tuple[CallFormat, ...]:
    return next((formats for key, formats in _FORMATS.items() if key in template_source), (HERMES,))
