"""Records one of llama.cpp's graphs, with what ggml's CPU backend computes for each node."""

import ctypes
from collections.abc import Sequence
from functools import partial

from op_table.errors import DeviceError
from op_table.ggml.tensor import Bytes, Tensor
from op_table.ggml.types import F16
from ov_frontend.formats.ggraph import RecordedGraph
from ov_frontend.formats.gguf_file import read_gguf
from ov_frontend.llama_cpp.layout import open_scratch_context
from ov_frontend.llama_cpp.llama import LlamaCppContext, LlamaCppModel
from ov_frontend.llama_cpp.reader import LiveGraph
from ov_frontend.models.hyperparameters import Hyperparameters
from ov_frontend.progress import create_progress_bar
from ov_frontend.runtime.validation import validate_token_ids


def record_graph(model: LlamaCppModel, token_ids: Sequence[int], is_step: bool) -> RecordedGraph:
    """Record the graph of all of `token_ids` or, with `is_step`, of the last token with the others cached.

    The graph's weights are valid only while `model` is alive.
    """
    context_length = Hyperparameters(read_gguf(model.path)).get_size("context_length")
    ids = validate_token_ids(token_ids, model.n_vocab, context_length)
    context = LlamaCppContext(model, len(ids), len(ids), F16)
    graphs = list[RecordedGraph]()
    n_past = len(ids) - 1 if is_step else 0
    if n_past:
        context.decode_tokens(ids[:n_past], [-1], partial(_compute_on_ggml_cpu, model))
    description = f"{model.path.name}: {len(ids) - n_past} tokens after {n_past}, computed by {model.llama}"
    context.decode_tokens(
        ids[n_past:],
        [-1],
        lambda graph_address: graphs.append(
            _record_node_results(model, context.read_graph(graph_address), description)
        ),
    )
    return graphs[0]


def _record_node_results(model: LlamaCppModel, live_graph: LiveGraph, description: str) -> RecordedGraph:
    graph = live_graph.graph
    results = dict[Tensor, Bytes]()
    for leaf in graph.leaves:
        if leaf.role != "weight":
            leaf.data = leaf.read_bytes().copy()
    # ggml reuses the memory of results, so each result is copied before the next node runs.
    with (
        open_scratch_context(model.llama) as context,
        create_progress_bar("Recording", len(graph.nodes), unit="node") as progress_bar,
    ):
        single_node_graph = model.llama.ggml_new_graph_custom(context, 1, False)
        for node in graph.nodes:
            if node.has_effect:
                model.llama.ggml_graph_clear(single_node_graph)
                model.llama.ggml_graph_add_node(single_node_graph, ctypes.addressof(live_graph.struct_by_tensor[node]))
                _compute_on_ggml_cpu(model, single_node_graph)
                results[node] = _copy_tensor_bytes(live_graph, node)
            progress_bar.update()
    results |= {output: _copy_tensor_bytes(live_graph, output) for output in graph.outputs if output not in results}
    return RecordedGraph(graph.nodes, graph.outputs, description, results=results)


def _copy_tensor_bytes(live_graph: LiveGraph, tensor: Tensor) -> Bytes:
    return live_graph.view_array(tensor).flatten().view("u1")


def _compute_on_ggml_cpu(model: LlamaCppModel, graph_address: int) -> None:
    backend = model.llama.ggml_backend_dev_init(model.backend.cpu_device, None)
    status = model.llama.ggml_backend_graph_compute(backend, graph_address)
    model.llama.ggml_backend_free(backend)
    if status:
        raise DeviceError(f"ggml failed to compute the graph of {model.path.name}, with status {status}")
