"""The `record` command."""

__lazy_modules__ = [
    "ov_frontend.explore.model_adapters",
    "ov_frontend.formats.ggraph",
    "ov_frontend.formats.sources",
    "ov_frontend.llama_cpp.library",
    "ov_frontend.llama_cpp.llama",
    "ov_frontend.llama_cpp.recording",
    "ov_frontend.model_file",
    "ov_frontend.progress",
]

from pathlib import Path

import click

import ov_frontend.llama_cpp.recording as recording
from ov_frontend.cli.options import MODEL_ARGUMENT, PATH_TYPE, PROGRESS_OPTION
from ov_frontend.explore.model_adapters import DecoderAdapter
from ov_frontend.formats.ggraph import save_graph
from ov_frontend.formats.sources import resolve
from ov_frontend.llama_cpp.library import require_library_directory
from ov_frontend.llama_cpp.llama import LlamaCppModel
from ov_frontend.model_file import open_model_file
from ov_frontend.progress import show_elapsed_time


@click.command("record")
@MODEL_ARGUMENT
@click.option("-o", "--output", type=PATH_TYPE, required=True, help="The .ggraph file to write.")
@click.option("-p", "--prompt", help="The input text. Its token ids are stored in the file.")
@click.option("--step", is_flag=True, help="Record only the last token, with the earlier tokens cached.")
@PROGRESS_OPTION
def record_graph(source: str, output: Path, prompt: str | None, step: bool) -> None:
    """Record llama.cpp's graph of a model, with ggml's results.

    The file includes the weights. `ov-frontend check FILE` compares a device with it, node by node.
    """
    require_library_directory()  # fail before any download if llama.cpp is missing
    file = open_model_file(resolve(source))
    model = LlamaCppModel(file.path)
    graph = recording.record_graph(model, DecoderAdapter(file).tokenize_prompt(prompt, model.n_vocab), step)
    with show_elapsed_time("Writing"):
        save_graph(graph, output)
    click.echo(f"{output}: {len(graph.nodes):,} nodes of {graph.description}", err=True)
