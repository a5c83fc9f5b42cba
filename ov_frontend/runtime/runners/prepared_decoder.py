"""What the paged and stateless runners derive from a builder's decoder."""

from collections.abc import Callable

from op_table.ggml import to_int
from op_table.ggml.graph import Graph
from ov_frontend.models.builder import Decoder
from ov_frontend.models.inputs import DecoderVariant
from ov_frontend.runtime.backend.compiler import UNPINNED, Compiler
from ov_frontend.runtime.backend.device import Device
from ov_frontend.runtime.backend.memory_budget import count_weight_bytes
from ov_frontend.runtime.backend.precision import select_decoder_properties, uses_vnni
from ov_frontend.runtime.backend.weight_cache import load_constants
from ov_frontend.runtime.cache.recurrent import SlotCache
from ov_frontend.runtime.runners.base import RunnerInfo, StepCost
from ov_frontend.translate.converter import Converter

type DecoderFactory = Callable[[DecoderVariant], Decoder]

# Measured in docs/performance.md. More tokens reach more experts, and without VNNI every token is slow.
_FAST_STEP_COST = StepCost(fixed=0.2, per_token=0.11)
_SLOW_STEP_COST = StepCost(fixed=0.3, per_token=0.4)
_SLOW_KERNEL_STEP_COST = StepCost(fixed=0.05, per_token=0.45)
_LOOP_STEP_COST = StepCost(fixed=1.5, per_token=0.5)  # Mamba's scan of several tokens is a Loop that is not fused


class PreparedDecoder:
    """An optimized graph, with a converter that holds its constants and the properties to compile it with."""

    def __init__(self, decoder: Decoder, graph: Graph, converter: Converter, device: Device) -> None:
        self._device = device
        self._n_vocab = decoder.n_vocab
        self.masks = decoder.masks
        self.graph = graph
        self.converter = converter
        self.draft_head: PreparedDecoder | None = None
        self._token_weight_bytes = count_token_weight_bytes(decoder.graph)
        self.weight_bytes = count_weight_bytes(graph, device.target.instruction_set, device.target.weight_layout)
        self.state_sizes = {cache.name: to_int(cache.ne[0]) for cache in self.graph.outputs if cache.cache == "slots"}
        self.is_recurrent = bool(self.state_sizes)
        self._ops = {node.op for node in decoder.graph.nodes}
        self.uses_buckets = self._device.static or (self.is_recurrent and not self._device.target.supports_loops)
        self.properties = UNPINNED | select_decoder_properties(self._device, self.graph, self.is_recurrent)

    def create_slot_cache(self) -> SlotCache | None:
        return SlotCache(self.state_sizes, self._device) if self.is_recurrent else None

    def describe_runner(self, supports_batching: bool) -> RunnerInfo:
        weight_bytes = self._token_weight_bytes
        return RunnerInfo(self._n_vocab, weight_bytes, supports_batching, self.is_recurrent, self._get_step_cost())

    def _get_step_cost(self) -> StepCost | None:
        if self.uses_buckets:
            return None
        has_experts = "MUL_MAT_ID" in self._ops
        if isa := self._device.target.instruction_set:
            return _FAST_STEP_COST if isa.has_vnni and not has_experts else _SLOW_KERNEL_STEP_COST
        if "SSM_SCAN" in self._ops:
            return _LOOP_STEP_COST
        return _FAST_STEP_COST if uses_vnni(self._device) and not has_experts else _SLOW_STEP_COST


class DecoderVariants(dict[DecoderVariant, PreparedDecoder]):
    """Builds each variant on first use."""

    def __init__(self, build_decoder: DecoderFactory, compiler: Compiler) -> None:
        self._build_decoder = build_decoder
        self._compiler = compiler

    def __missing__(self, variant: DecoderVariant) -> PreparedDecoder:
        decoder = self[variant] = _prepare_decoder(self._build_decoder(variant), self._compiler)
        return decoder


def _prepare_decoder(decoder: Decoder, compiler: Compiler) -> PreparedDecoder:
    graph = compiler.optimize_graph(decoder.graph)
    if not (head := decoder.draft_head):
        return PreparedDecoder(
            decoder, graph, compiler.create_converter(load_constants(graph, compiler)), compiler.device
        )
    # With the same leaves and one converter, both graphs use one converted copy of these matrices.
    shared = {leaf.name: leaf for leaf in graph.leaves if leaf.name in ("token_embd.weight", "output.weight")}
    head_graph = compiler.optimize_graph(head.graph).map_tensors(lambda tensor: shared.get(tensor.name, tensor))
    joined_graph = Graph([*graph.nodes, *head_graph.nodes], [*graph.outputs, *head_graph.outputs])
    converter = compiler.create_converter(load_constants(joined_graph, compiler))
    prepared = PreparedDecoder(decoder, graph, converter, compiler.device)
    prepared.draft_head = PreparedDecoder(head, head_graph, converter, compiler.device)
    return prepared


def count_token_weight_bytes(graph: Graph) -> int:
    """Return the size of the matrices that a builder's graph multiplies one token by. Only selected experts count."""
    byte_count = 0
    for node in graph.nodes:
        if node.op in ("MUL_MAT", "MUL_MAT_ID") and (matrix := node.src[0]) and matrix.owner.role == "weight":
            matrix_count = node.ne[1] if node.op == "MUL_MAT_ID" else matrix.ne[2]
            byte_count += to_int(matrix.nb[2] * matrix_count)
    return byte_count
