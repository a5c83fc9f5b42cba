"""The `run` and `chat` commands."""

__lazy_modules__ = ["ov_frontend.runtime.generation.request", "ov_frontend.runtime.text_model"]

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby, takewhile
from operator import attrgetter
from typing import Any

import click

from op_table.errors import InputError
from ov_frontend.cli.options import add_sampling_options, add_text_model_options
from ov_frontend.runtime.generation.request import Reply
from ov_frontend.runtime.text_model import Stream, TextModel

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_EFFORT_BY_SWITCH = {"on": "medium", "off": "none"}
_REASONING_OPTION = click.option(
    "--reasoning",
    "reasoning_effort",
    type=click.Choice([*_EFFORT_BY_SWITCH, "auto", "low", "medium", "high"]),
    default="auto",
    callback=lambda _, __, value: None if value == "auto" else _EFFORT_BY_SWITCH.get(value, value),
    help="Whether the model reasons, or its effort; auto uses the chat template's default.",
)


@click.command("run")
@add_text_model_options
@click.argument("prompt")
@click.option("--raw", is_flag=True, help="Complete the prompt without applying the chat template.")
@_REASONING_OPTION
@add_sampling_options
def generate_reply(
    load_model: Callable[[], TextModel], prompt: str, raw: bool, system: str | None, **options: Any
) -> None:
    """Generate one reply. If PROMPT is -, it is read from standard input."""
    if raw and system:
        raise InputError("--system-prompt requires the chat template, which --raw disables")
    if raw and options.pop("reasoning_effort"):
        raise InputError("--reasoning requires the chat template, which --raw disables")
    if prompt == "-":
        prompt = "".join(_read_piped_lines())
    _print_reply(
        load_model().stream(
            prompt if raw else [*_create_system_messages(system), {"role": "user", "content": prompt}], **options
        )
    )


@click.command("chat")
@add_text_model_options
@_REASONING_OPTION
@add_sampling_options
def run_chat(load_model: Callable[[], TextModel], system: str | None, **options: Any) -> None:
    """Chat with a model, one line per message. /clear resets the history, and /exit quits."""
    model = load_model()
    system_messages = _create_system_messages(system)
    token_budget = model.context - min(options["max_tokens"] or model.context, model.context // 4)
    previous_messages: list[dict[str, Any]] = []
    tokenize_chat = partial(model.tokenize_chat, reasoning_effort=options["reasoning_effort"])
    for line in _read_user_messages():
        if line == "/clear":
            previous_messages = []
            continue
        messages = [*previous_messages, {"role": "user", "content": line}]
        try:
            while len(messages) > 1 and len(tokenize_chat(system_messages + messages)) > token_budget:
                messages = messages[2:]
            stream = model.stream(system_messages + messages, **options)
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            _print_status(f"error: {error}")
            continue
        if n_dropped := (len(previous_messages) + 1 - len(messages)) // 2:
            _print_status(f"The context of {model.context} tokens is full: dropped the {n_dropped} oldest turn(s).")
        previous_messages = [*messages, _print_reply(stream).message]


def _create_system_messages(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


def _read_user_messages() -> Iterator[str]:
    lines = map(str.strip, _read_terminal_lines() if sys.stdin.isatty() else _read_piped_lines())
    return filter(None, takewhile(lambda line: line != "/exit", lines))


def _read_terminal_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (enables line editing in `input`; the Windows console has it built in)
    with suppress(EOFError):
        while True:
            yield input("> " if sys.stdout.isatty() else "")


def _read_piped_lines() -> Iterator[str]:
    try:
        yield from click.open_file("-", encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("standard input is not UTF-8 text") from None


def _print_reply(stream: Stream) -> Reply:
    """Print the text to standard output, and the reasoning to standard error."""
    for delta_type, deltas in groupby(stream.iterate_deltas(), attrgetter("type")):
        is_reasoning = delta_type == "reasoning"
        file = sys.stderr if is_reasoning else sys.stdout
        is_terminal = file.isatty()
        for delta in deltas:
            text = _CONTROL_CHARACTERS.sub("", delta.text) if is_terminal else delta.text
            file.write(click.style(text, dim=True) if is_reasoning and is_terminal else text)
            file.flush()
        if is_reasoning:
            click.echo(err=True)
    click.echo()
    reply = stream.reply
    assert reply
    timings = reply.timings
    _print_status(
        f"prompt: {_format_timing(timings.prompt_tokens - timings.cached_tokens, timings.prompt_seconds)}; "
        f"reply: {_format_timing(timings.generated_tokens, timings.generation_seconds)}"
        + ("; truncated at the token limit" if reply.finish_reason == "length" else "")
    )
    return reply


def _format_timing(n_tokens: int, seconds: float) -> str:
    return f"{n_tokens} tokens in {seconds:.2f} s"


def _print_status(text: str) -> None:
    click.secho(text, err=True, dim=True)
