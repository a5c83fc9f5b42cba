"""Reads a model's hyperparameters, sizes and support status from its header."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from op_table.errors import FormatError, UnsupportedError
from op_table.ggml import dims, to_int
from op_table.ggml.graph import Graph
from op_table.ggml.types import Type
from op_table.kernels.instruction_sets import detect_instruction_set
from ov_frontend.explore.formatting import format_bytes
from ov_frontend.explore.model_adapters import DecoderAdapter, GraphAdapter, ModelAdapter, ModelFileAdapter
from ov_frontend.explore.report import Report, Reportable, Table
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.llama_cpp.llama import LlamaCppModel
from ov_frontend.llama_cpp.text_model_spec import BUILDERS, LLAMA_CPP, has_builder, require_llama_cpp_for
from ov_frontend.runtime.backend.memory_budget import count_weight_bytes
from ov_frontend.translate.support import check_support

# The metadata keys of each ModelInfo field, without the architecture prefix: GGUF's, then whisper.cpp's.
_METADATA_KEYS = {
    "layers": ("block_count", "n_text_layer"),
    "width": ("embedding_length", "n_text_state"),
    "heads": ("attention.head_count", "n_text_head"),
    "kv_heads": ("attention.head_count_kv",),
    "experts": ("expert_count",),
    "experts_used": ("expert_used_count",),
    "context": ("context_length", "n_text_ctx"),
}
_KV_ELEMENT_BYTES = 2  # f16, as in precision="auto"
_LLAMA_CPP_SUPPORT = (
    "with llama.cpp's graphs, if it is a causal decoder and every op has a translator (checked on load)"
)


@dataclass(repr=False)
class ModelInfo(Reportable):
    """The field names are the JSON keys of `inspect`. A field that does not apply, or is unknown, is None."""

    file: str
    supported: bool = True
    reason: str | None = None  # why the model is unsupported
    graphs: str | None = None  # the graph source, as `load` names it
    name: str | None = None
    kind: str | None = None
    architecture: str | None = None
    parameters: int | None = None
    layers: int | None = None
    width: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    experts: int | None = None
    experts_used: int | None = None
    context: int | None = None
    vocabulary: int | None = None
    tokenizer: str | None = None
    chat_template: bool | None = None
    nodes: int | None = None
    weight_bytes: int | None = None  # in the file
    memory_bytes: int | None = None  # the minimum once loaded, excluding caches
    cache_bytes_per_token: int | None = None
    state_bytes: int | None = None  # of one sequence's recurrent state
    types: Table = field(default_factory=lambda: _tabulate_weight_types([]))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"types": self.types.to_records()}

    def get_architecture_fields(self) -> dict[str, object]:
        """Return the fields that contain no free text from the file, and are therefore safe in a bug report."""
        heads = f"{self.heads} ({self.kv_heads} KV)" if self.kv_heads not in (None, self.heads) else self.heads
        return {
            "model type": self.kind,
            "architecture": self.architecture,
            "parameters": self.parameters,
            "layers": self.layers,
            "hidden size": self.width,
            "heads": heads,
            "experts": f"{self.experts}, {self.experts_used} per token" if self.experts else None,
            "context": self.context,
            "vocabulary": self.vocabulary,
            "ggml nodes": self.nodes,
        }

    def build_report(self) -> Report:
        support = (
            f"no: {self.reason}" if not self.supported else _LLAMA_CPP_SUPPORT if self.graphs == LLAMA_CPP else True
        )
        fields = {"supported": support, "name": self.name} | self.get_architecture_fields()
        fields |= {"tokenizer": self.tokenizer, "chat template": self.chat_template}
        if self.weight_bytes:
            fields["weights"] = format_bytes(self.weight_bytes)
        if self.memory_bytes:
            fields["memory needed"] = f"at least {format_bytes(self.memory_bytes)}"
        if token_bytes := self.cache_bytes_per_token:
            context_bytes = token_bytes * (self.context or 0)
            fields["KV cache"] = f"{format_bytes(token_bytes)} per token, {format_bytes(context_bytes)} at full context"
        if self.state_bytes:
            fields["recurrent state"] = f"{format_bytes(self.state_bytes)} per sequence"
        return Report(self.file, fields, [self.types])


def read_model_info(adapter: ModelAdapter) -> ModelInfo:
    info = _read_header_info(adapter.file) if isinstance(adapter, ModelFileAdapter) else ModelInfo("graph")
    if isinstance(adapter, GraphAdapter):
        info.types = tabulate_graph_weights(adapter.graph)
    type_records = info.types.to_records()
    info.parameters = sum(record["parameters"] for record in type_records)
    info.weight_bytes = sum(record["bytes"] for record in type_records)
    try:
        if isinstance(adapter, DecoderAdapter) and not has_builder(adapter.file):
            require_llama_cpp_for(adapter.file)
            adapter.check_vocabulary()
            LlamaCppModel(adapter.file.path, header_only=True)  # raises if llama.cpp does not support the architecture
            info.graphs = LLAMA_CPP
            return info
        graphs = list(adapter.graphs.values())
        for graph in graphs:
            check_support(graph)
        adapter.check_vocabulary()
    except (UnsupportedError, FormatError) as error:
        info.supported = False
        info.reason = str(error)
        if isinstance(adapter, ModelFileAdapter):
            path = str(adapter.file.path)
            info.reason = info.reason.removeprefix(f"{path}: ").replace(path, "the file")
        return info
    info.kind = adapter.description
    info.nodes = sum(len(graph.nodes) for graph in graphs)
    combined_graph = Graph([node for graph in graphs for node in graph.nodes], [])
    size = count_weight_bytes(combined_graph, detect_instruction_set() if isinstance(adapter, DecoderAdapter) else None)
    info.memory_bytes = adapter.weight_copies * size.constants + size.kernels
    if isinstance(adapter, ModelFileAdapter):
        info.graphs = BUILDERS
        info.cache_bytes_per_token = _KV_ELEMENT_BYTES * _count_cache_elements(graphs, "append") or None
        info.state_bytes = 4 * _count_cache_elements(graphs, "slots") or None
    return info


def tabulate_graph_weights(graph: Graph) -> Table:
    return _tabulate_weight_types((leaf.type, to_int(leaf.size)) for leaf in graph.leaves if leaf.role == "weight")


def _tabulate_weight_types(weights: Iterable[tuple[Type, int]]) -> Table:
    """Return one row per type. `weights` yields each weight's type and element count."""
    sizes_by_type = defaultdict(list)
    for type_, size in weights:
        sizes_by_type[type_].append(size)
    rows = []
    for type_, sizes in sizes_by_type.items():
        n_bytes = sum(sizes) // type_.block_size * type_.block_bytes
        rows.append((type_.name, len(sizes), sum(sizes), n_bytes, 8 * type_.block_bytes / type_.block_size))
    return Table(("type", "tensors", "parameters", "bytes", "bits"), sorted(rows, key=lambda row: -row[3]))


def _read_header_info(file: GGUFFile) -> ModelInfo:
    """Read the header. A value of the wrong type is ignored, so that a corrupt file can still be described."""

    def get_string(key: str) -> str | None:
        return value if isinstance(value := file.metadata.get(key), str) else None

    info = ModelInfo(file.path.name, name=get_string("general.name"), architecture=get_string("general.architecture"))
    for name, keys in _METADATA_KEYS.items():
        for value in (file.metadata.get(f"{info.architecture}.{key}") for key in keys):
            # A hybrid model has a value for each layer.
            if numbers := [n for n in (value if isinstance(value, list) else [value]) if type(n) is int]:
                setattr(info, name, max(numbers))
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    n_vocab = len(tokens) if isinstance(tokens, list) else file.get_metadata("whisper.n_vocab", int, 0) or None
    info.vocabulary = n_vocab
    if tokenizer_model := get_string("tokenizer.ggml.model"):
        info.tokenizer = ", ".join(filter(None, [tokenizer_model, get_string("tokenizer.ggml.pre")]))
        info.chat_template = "tokenizer.chat_template" in file.metadata
    info.types = _tabulate_weight_types((tensor.type, math.prod(tensor.ne)) for tensor in file.tensors.values())
    return info


def _count_cache_elements(graphs: Iterable[Graph], cache_type: str) -> int:
    """Return the number of elements in caches of `cache_type`, for one token of one sequence."""
    return sum(
        dims.evaluate_dim(leaf.size, lambda _: 1)
        for graph in graphs
        for leaf in graph.leaves
        if leaf.cache == cache_type
    )
