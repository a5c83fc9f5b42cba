"""The tags that chat templates put around reasoning and text. `scanner.py` describes the patterns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MessageFormat:
    """The first pattern of each tuple is also the exact text that a model writes."""

    reasoning_starts: tuple[str, ...] = ()
    reasoning_ends: tuple[str, ...] = ()
    text_starts: tuple[str, ...] = ()
    text_ends: tuple[str, ...] = ()
    separators: tuple[str, ...] = ()  # between the messages of one reply
    effort_levels: tuple[str, ...] = ()  # the values of `reasoning_effort` that the model knows; empty for any

    @property
    def has_tags(self) -> bool:
        return bool(self.reasoning_starts or self.text_starts)


def _create_tag_format(*names: str, effort_levels: tuple[str, ...] = ()) -> MessageFormat:
    starts = tuple(f"<{name}>" for name in names)
    return MessageFormat(starts, tuple(f"</{name}>" for name in names), effort_levels=effort_levels)


_THINK = _create_tag_format("think")
_THREE_LEVELS = ("low", "medium", "high")

# The first entry whose key is in the template's source applies.
_FORMATS = {
    "<|channel|>": MessageFormat(  # GPT-OSS
        ("<|channel|>analysis<|message|>",),
        ("<|end|>",),
        (
            "<|channel|>final<|message|>",
            "<|channel|>commentary<|message|>",
            "<|channel|>final <|constrain|> $word<|message|>",
        ),
        ("<|end|>",),
        ("<|start|>assistant",),
        _THREE_LEVELS,
    ),
    "to=self": MessageFormat(  # Muse
        (" to=self<|message|>",),
        ("<|eom|>",),
        (" to=user<|message|>", " to=commentary<|message|>", "<|message|>"),
        ("<|eom|>",),
        ("<|start|>assistant",),
        ("minimal", *_THREE_LEVELS),
    ),
    "<|content_thinking|>": MessageFormat(  # Inkling
        ("<|content_thinking|>",),
        ("<|end_message|>",),
        ("<|content_text|>",),
        ("<|end_message|>",),
        ("<|message_model|>",),
        ("none", "minimal", *_THREE_LEVELS, "max"),
    ),
    "<|tool_call:begin|>": MessageFormat(  # Solar Open
        ("<|think|>",), ("<|end|>",), ("<|content|>",), ("<|end|>",), ("<|begin|>assistant",), _THREE_LEVELS
    ),
    "<|open|>": MessageFormat(  # Kimi K3
        ("<|open|>think<|sep|>",),
        ("<|close|>think<|sep|>",),
        ("<|open|>response<|sep|>",),
        ("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
        effort_levels=("low", "high", "max"),
    ),
    "<|START_THINKING|>": MessageFormat(  # Command
        ("<|START_THINKING|>",),
        ("<|END_THINKING|>",),
        ("<|START_RESPONSE|>", "<|START_TEXT|>"),
        ("<|END_RESPONSE|>", "<|END_TEXT|>"),
    ),
    "<|channel>": MessageFormat(("<|channel>thought", "<|channel>"), ("<channel|>",)),  # Gemma 4
    "[THINK]": MessageFormat(("[THINK]",), ("[/THINK]",)),  # Mistral
    "<|inner_prefix|>": MessageFormat(("<|inner_prefix|>",), ("<|inner_suffix|>",)),  # Apertus
    "[BEGIN FINAL RESPONSE]": MessageFormat(  # Apriel
        ("Here are my reasoning steps:",),
        ("[BEGIN FINAL RESPONSE]",),
        ("[BEGIN FINAL RESPONSE]",),
        ("[END FINAL RESPONSE]",),
    ),
    "<response></response>": MessageFormat(("<think>",), ("</think>",), ("<response>",), ("</response>",)),  # Granite 3
    "<seed:think>": _create_tag_format("seed:think"),
    "<mm:think>": _create_tag_format("mm:think"),
    "<ifm|think>": _create_tag_format("ifm|think", "ifm|think_fast", "ifm|think_faster", effort_levels=_THREE_LEVELS),
    "<think{}>": _create_tag_format("think:opensource", effort_levels=("no_think", "low", "high")),  # Hy3
    "think>": _THINK,
    ">>>all": MessageFormat(text_starts=("all\n", ">>>all\n")),  # Functionary 3.2
}


def select_message_format(template_source: str, has_think_token: bool) -> MessageFormat:
    """`has_think_token` is whether the vocabulary has `<think>`, which some reasoning models' templates omit."""
    default = _THINK if has_think_token else MessageFormat()
    return next((message_format for key, message_format in _FORMATS.items() if key in template_source), default)
