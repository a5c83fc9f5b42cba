"""The `serve` command."""

from pathlib import Path
from signal import SIGINT
from typing import Any

import click

import ov_frontend
from op_table.errors import InputError, UnsupportedError
from ov_frontend.cli.options import add_loading_options, pop_loading_options
from ov_frontend.cli.signals import exit_immediately
from ov_frontend.printable import escape_control_characters
from ov_frontend.serve.policy import MEBIBYTE, Policy, is_loopback

_POSITIVE_INTEGER = click.IntRange(1)


@click.command("serve", context_settings={"show_default": True})
@click.argument("sources", metavar="MODEL...", nargs=-1, required=True)
@click.option("-a", "--alias", "aliases", multiple=True, help="The model name in requests; one per model.")
@click.option("--host", default=Policy.host, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, help="0 selects a free port.")
@click.option("--api-key", envvar="OV_FRONTEND_API_KEY", show_envvar=True, help="The API key that requests must send.")
@click.option("--allow-origin", "origins", multiple=True, metavar="URL", help="An origin to allow for CORS.")
@click.option("-np", "--parallel", type=_POSITIVE_INTEGER, default=8, help="The maximum number of sequences per batch.")
@click.option(
    "--max-requests",
    type=_POSITIVE_INTEGER,
    default=Policy.max_requests,
    help="Running and queued requests; more get HTTP 429.",
)
@click.option(
    "--max-body",
    type=_POSITIVE_INTEGER,
    default=Policy.max_body // MEBIBYTE,
    help="The body size limit in MiB; larger ones get HTTP 413.",
)
@click.option(
    "--max-upload",
    type=_POSITIVE_INTEGER,
    default=Policy.max_upload // MEBIBYTE,
    help="The body size limit for audio, in MiB.",
)
@add_loading_options
def serve_models(
    sources: tuple[str, ...],
    aliases: tuple[str, ...],
    host: str,
    port: int,
    api_key: str | None,
    origins: tuple[str, ...],
    max_requests: int,
    max_body: int,
    max_upload: int,
    parallel: int,
    **flags: Any,
) -> None:
    """Serve models through OpenAI's HTTP API."""
    try:  # not at module level: where imports are eager, every command would need the `serve` extra
        from ov_frontend.serve.app import create_app, create_listener, create_server
    except ModuleNotFoundError as error:
        raise UnsupportedError(f'the server needs {error.name}: pip install "ov-frontend[serve]"') from None
    names = _resolve_model_names(sources, aliases)
    load_options: dict[str, Any] = pop_loading_options(flags) | {"parallel": parallel}
    if len(sources) > 1 and (load_options["lora"] or load_options["draft"]):
        raise InputError(f"--lora, --lora-scaled and --model-draft require one MODEL, not {len(sources)}")
    if api_key == "":
        raise InputError("--api-key is empty")
    policy = Policy(host, api_key, origins, max_requests, max_body * MEBIBYTE, max_upload * MEBIBYTE)
    with create_listener(host, port) as listener:
        models = {name: ov_frontend.load(source, **load_options) for name, source in zip(names, sources, strict=True)}
        if not api_key and not is_loopback(host):
            click.echo("warning: --api-key is not set, so any client that reaches this address has access", err=True)
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
        click.echo(escape_control_characters(f"Serving {', '.join(names)} at {address}"), err=True)
        server = create_server(create_app(models, policy))
        # SIGTERM lets running requests finish; SIGINT exits immediately.
        shut_down_gracefully = server.handle_exit
        server.handle_exit = lambda sig, frame: (  # type: ignore[method-assign]
            exit_immediately(sig) if sig == SIGINT else shut_down_gracefully(sig, frame)
        )
        server.run([listener])


def _resolve_model_names(sources: tuple[str, ...], aliases: tuple[str, ...]) -> list[str]:
    if aliases and len(aliases) != len(sources):
        raise InputError(f"expected 0 or {len(sources)} --alias values, one per model, not {len(aliases)}")
    names = list(aliases) or [_get_default_model_name(source) for source in sources]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two models are named {duplicates[0]}; specify an --alias for each")
    return names


def _get_default_model_name(source: str) -> str:
    path = Path(source).absolute()
    if not path.exists():
        return source
    return path.stem if path.suffix.lower() in (".gguf", ".bin") else path.name
