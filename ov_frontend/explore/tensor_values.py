"""Reads the values of a graph's nodes."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from op_table.ggml import Tensor, dims
from op_table.ggml.blocks import Array
from ov_frontend.explore.graph_index import GraphIndex, create_no_match_error
from ov_frontend.explore.model_adapters import GraphAdapter, ModelAdapter
from ov_frontend.explore.node_trace import NodeTrace, NodeTracer
from ov_frontend.explore.probe import Probe
from ov_frontend.explore.report import Report, Reportable, Table
from ov_frontend.runtime.backend.device import Device


class Values(Reportable, Mapping[str, Array]):
    """Arrays by node label, in execution order."""

    def __init__(self, arrays: dict[str, Array]) -> None:
        self._arrays = arrays

    def __getitem__(self, label: str) -> Array:
        return self._arrays[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    @property
    def table(self) -> Table:
        rows = [(label, str(x.shape), *compute_statistics(x).values()) for label, x in self._arrays.items()]
        return Table(("node", "shape", "min", "max", "mean", "rms"), rows)

    def build_report(self) -> Report:
        return Report("Values", tables=[self.table])


def compute_statistics(values: Array) -> dict[str, float]:
    x = values.astype("f8")
    with np.errstate(all="ignore"):
        return {"min": x.min(), "max": x.max(), "mean": x.mean(), "rms": np.sqrt(np.square(x).mean())}


def read_values(adapter: ModelAdapter, pattern: str | Tensor, prompt: Any) -> Values:
    """Run on the CPU in exact precision and without passes, so that each value is what ggml would compute."""
    graph_indexes = [GraphIndex(graph.nodes) for graph in adapter.graphs.values()]
    if not (
        matches := [
            graph_index.labels[node] for graph_index in graph_indexes for node in graph_index.find_nodes(pattern)
        ]
    ):
        raise create_no_match_error(
            pattern, (label for graph_index in graph_indexes for label in graph_index.labels.values())
        )
    requested_labels = set(matches)
    arrays = {}

    def select_nodes(graph_index: GraphIndex) -> set[Tensor]:
        requested_nodes = (node for node in graph_index.nodes if graph_index.labels[node] in requested_labels)
        return {node for node in requested_nodes if node.is_compute_op or node.owner.cache != "append"}

    def store_result(trace: NodeTrace, parts: list[Array]) -> None:
        values = np.concatenate([part.ravel() for part in parts])
        if isinstance(adapter, GraphAdapter):
            arrays[trace.label] = values.reshape([*map(dims.to_int, trace.node.shape)])
        else:
            arrays[trace.label] = _reshape_for_single_sequence(trace.node, values)

    probe = Probe(NodeTracer(select_nodes=select_nodes), store_result)
    compiler = probe.create_compiler(Device.for_inference("CPU", "exact"), passes=())  # a pass may reorder features
    for run_stage in adapter.create_stages(compiler, prompt, all_tokens=True).values():
        run_stage()
    return Values(arrays)


def _reshape_for_single_sequence(node: Tensor, values: Array) -> Array:
    """Reshape `values` without the axes that always have size 1. The token axis remains, even for one token."""
    sizes = [size for n in node.shape if (size := dims.bind_symbols(n, {"n_seqs": 1})) != 1]
    n_dynamic_axes = sum(not isinstance(size, int) for size in sizes)
    if n_dynamic_axes > 1:  # attention scores, which have two token axes of equal size
        static_size = np.prod([size for size in sizes if isinstance(size, int)])
        sizes = [
            size if isinstance(size, int) else round((values.size / static_size) ** (1 / n_dynamic_axes))
            for size in sizes
        ]
    shape = [size if isinstance(size, int) else -1 for size in sizes]
    return values.reshape(shape) if n_dynamic_axes < 2 or np.prod(shape) == values.size else values
