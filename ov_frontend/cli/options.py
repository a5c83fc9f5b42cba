"""Options that several commands share. Those that llama.cpp also has use its flag names."""

__lazy_modules__ = [
    "ov_frontend.formats.reading",
    "ov_frontend.formats.sources",
    "ov_frontend.formats.whisper_bin",
    "ov_frontend.model_file",
    "ov_frontend.progress",
]

import csv
import functools
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

import ov_frontend
from op_table.errors import InputError
from ov_frontend.formats.reading import translate_read_errors
from ov_frontend.formats.sources import resolve
from ov_frontend.formats.whisper_bin import check_whisper_bin
from ov_frontend.model_file import is_speech_model_file
from ov_frontend.progress import configure_progress_bars

type CommandFunction = Callable[..., None]


class _UserPath(click.Path):
    """A path with `~` expanded, which Windows shells do not do."""

    def convert(self, value: Any, *_: Any, **__: Any) -> Path:
        return Path(os.path.expanduser(value))  # noqa: PTH111 (pathlib's raises on an unknown user)


def _configure_progress(_: click.Context, __: click.Parameter, show: bool | None) -> None:
    configure_progress_bars(show)


PATH_TYPE = _UserPath()  # not validated here: the code that opens a path reports the error
MODEL_ARGUMENT = click.argument("source", metavar="MODEL")
DEVICE_OPTION = click.option("--device", default="CPU", show_default=True, help="See `ov-frontend devices`.")
PRECISION_OPTION = click.option("--precision", type=click.Choice(["auto", "exact"]), default="auto", show_default=True)
STATIC_OPTION = click.option("--static", is_flag=True, help="Use static shapes, as on an NPU.")
JSON_OPTION = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
PROGRESS_OPTION = click.option(
    "--progress/--no-progress",
    default=None,
    callback=_configure_progress,
    expose_value=False,
    help="Show progress bars; on by default on a terminal.",
)
_LOADING_OPTIONS = [
    DEVICE_OPTION,
    PRECISION_OPTION,
    click.option("-t", "--threads", type=int, help="The number of CPU threads."),
    STATIC_OPTION,
    click.option(
        "--kernels",
        type=click.Choice(["auto", "openvino"]),
        default="auto",
        show_default=True,
        help="openvino disables the JIT-compiled CPU kernels.",
    ),
    click.option("--config", multiple=True, metavar="KEY=VALUE", help="An OpenVINO property."),
    PROGRESS_OPTION,
]
_CONTEXT_OPTION = click.option(
    "-c", "--ctx-size", "context", type=int, help="The maximum sequence length, in tokens; 0 uses the model's."
)
_CACHE_TYPE_OPTION = click.option(
    "-ctk",
    "--cache-type",
    type=click.Choice(["f16", "q8_0", "q4_0"]),
    default="f16",
    show_default=True,
    help="The type of the KV cache's keys and values.",
)
_ADAPTER_OPTIONS = [
    click.option("--lora", multiple=True, metavar="FILE,...", help="LoRA adapters in GGUF."),
    click.option("--lora-scaled", multiple=True, metavar="FILE:SCALE,...", help="LoRA adapters, each with a scale."),
]
_DRAFT_OPTION = click.option("-md", "--model-draft", "--draft", "draft", help="A draft model for speculative decoding.")
_GRAPHS_OPTION = click.option(
    "--graphs",
    type=click.Choice(["builders", "llama.cpp"]),
    help="The source of the model's graph; by default, llama.cpp only for an architecture that has no builder.",
)
_SAMPLING_OPTIONS = [
    click.option("-n", "--predict", "--n-predict", "max_tokens", type=int, help="Maximum new tokens; -1 is unlimited."),
    click.option("--temp", "--temperature", "temperature", type=float, help="0 selects greedy decoding."),
    click.option("--top-k", type=int),
    click.option("--top-p", type=float),
    click.option("--min-p", type=float),
    click.option("--repeat-penalty", type=float),
    click.option("--repeat-last-n", type=int),
    click.option("--dry-multiplier", type=float, help="The DRY repetition penalty; 0 disables it."),
    click.option("--dry-base", type=float),
    click.option("--dry-allowed-length", type=int),
    click.option("--dry-penalty-last-n", type=int),
    click.option("--dry-sequence-breaker", multiple=True, help="Replaces the default breakers; none removes them."),
    click.option("--xtc-probability", type=float, help="The probability of XTC for each token; 0 disables it."),
    click.option("--xtc-threshold", type=float),
    click.option("-l", "--logit-bias", multiple=True, metavar="ID(+/-)BIAS", help="Such as 15043+1 or 15043-inf."),
    click.option("--grammar", help="A GBNF grammar that the reply must follow."),
    click.option("--grammar-file", type=PATH_TYPE, help="A UTF-8 file with such a grammar."),
    click.option("--regex", help="A regular expression that the reply must match."),
    click.option("-s", "--seed", type=int, help="-1 selects a random seed."),
    click.option("-r", "--reverse-prompt", "--stop", "stop", multiple=True, help="A stop string that ends the reply."),
    click.option("--ignore-eos", is_flag=True, help="Never sample an end-of-turn token."),
    click.option("--speculate/--no-speculate", default=True, help="Use speculative decoding; on by default."),
    click.option("-sys", "--system-prompt", "system", help="The chat's system message."),
]


def add_text_model_options(command: CommandFunction) -> CommandFunction:
    """Add MODEL and the loading options. `command` receives `load_model`, to call after validating its input."""
    return _apply_decorators(_bind_model_loader(command, _load_text_model), [MODEL_ARGUMENT, add_loading_options])


def add_speech_model_options(command: CommandFunction) -> CommandFunction:
    """Add MODEL and the loading options for a Whisper model. `command` receives `load_model`."""
    return _apply_decorators(_bind_model_loader(command, _load_speech_model), [MODEL_ARGUMENT, *_LOADING_OPTIONS])


def add_loading_options(command: CommandFunction) -> CommandFunction:
    """Add the options that `pop_loading_options` reads."""
    return _apply_decorators(
        command,
        [*_LOADING_OPTIONS, _CONTEXT_OPTION, _CACHE_TYPE_OPTION, _DRAFT_OPTION, _GRAPHS_OPTION, add_adapter_options],
    )


def add_adapter_options(command: CommandFunction) -> CommandFunction:
    """Add the LoRA options. `command` receives them as `lora`, a list of (path, scale)."""

    @functools.wraps(command)
    def call_with_adapters(lora: tuple[str, ...], lora_scaled: tuple[str, ...], **flags: Any) -> None:
        command(lora=_parse_adapters(lora, lora_scaled), **flags)

    return _apply_decorators(call_with_adapters, _ADAPTER_OPTIONS)


def pop_loading_options(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove the loading options from `flags`, and return them as keyword arguments for `load`."""
    names = ("device", "precision", "threads", "static", "kernels", "cache_type", "lora", "draft", "graphs")
    return {name: flags.pop(name) for name in names if name in flags} | {
        "context": flags.pop("context", None) or None,
        "config": dict(pair.partition("=")[::2] for pair in flags.pop("config")),
    }


def _bind_model_loader(command: CommandFunction, load_model: Callable[..., object]) -> CommandFunction:
    @functools.wraps(command)
    def call_with_loader(source: str, **flags: Any) -> None:
        options = pop_loading_options(flags)
        command(lambda: load_model(source, **options), **flags)

    return call_with_loader


def _parse_adapters(unscaled: tuple[str, ...], scaled: tuple[str, ...]) -> list[tuple[str, float]]:
    adapters = [(path, 1.0) for row in csv.reader(unscaled) for path in row]
    for item in (item for row in csv.reader(scaled) for item in row):
        path, _, scale = item.rpartition(":")
        try:
            adapters.append((path, float(scale if path else "")))
        except ValueError:
            raise InputError(f"--lora-scaled expects FILE:SCALE, not {item!r}") from None
    return adapters


def _load_text_model(source: str, **options: Any) -> object:
    if is_speech_model_file(path := resolve(source)):
        raise InputError(f"{source} is a Whisper model; use `ov-frontend transcribe`")
    return ov_frontend.load(path, **options)


def _load_speech_model(source: str, **options: Any) -> object:
    check_whisper_bin(path := resolve(source))  # fail before a text model is compiled
    return ov_frontend.load(path, **options)


def add_sampling_options(command: CommandFunction) -> CommandFunction:
    @functools.wraps(command)
    def call_with_sampling_options(*arguments: Any, **options: Any) -> None:
        options["logit_bias"] = [_parse_logit_bias(text) for text in options["logit_bias"]]
        breakers = options.pop("dry_sequence_breaker")
        options["dry_sequence_breakers"] = _parse_breakers(breakers) if breakers else None
        if grammar_file := options.pop("grammar_file"):
            if options["grammar"] is not None:
                raise InputError("--grammar and --grammar-file cannot be combined")
            options["grammar"] = _read_grammar(grammar_file)
        command(*arguments, **options | {name: None for name in ("max_tokens", "seed") if options[name] == -1})

    return _apply_decorators(call_with_sampling_options, _SAMPLING_OPTIONS)


def _read_grammar(path: Path) -> str:
    try:
        with translate_read_errors(path):
            return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"--grammar-file: {path} is not UTF-8 text") from None


def _parse_logit_bias(text: str) -> tuple[int, float]:
    if match := re.fullmatch(r"(\d+)([+-].+)", text):
        with suppress(ValueError):
            return int(match[1]), float(match[2])
    raise InputError(f"--logit-bias expects a token id and a signed bias, such as 15043+1, not {text!r}")


def _parse_breakers(breakers: tuple[str, ...]) -> list[str]:
    return [text.replace(r"\n", "\n") for text in breakers if text != "none"]


def _apply_decorators(command: CommandFunction, decorators: list[Any]) -> CommandFunction:
    return functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)
