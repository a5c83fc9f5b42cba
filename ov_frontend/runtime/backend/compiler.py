"""The path from a ggml graph to a compiled model: passes, conversion and compilation."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import openvino as ov

from op_table.errors import DeviceError
from op_table.ggml.blocks import Array
from op_table.ggml.graph import Graph
from op_table.kernels.kv_pools import KVPools
from op_table.kernels.machine_code import set_object_cache
from op_table.kernels.program import FUSED_OP
from op_table.kernels.selection import find_kernel
from op_table.kernels.state_slots import StateSlots
from op_table.kernels.translation import translate_fused_node
from ov_frontend.formats.reading import release_pages_periodically
from ov_frontend.passes import DEFAULT_PASSES, Pass, apply_passes
from ov_frontend.passes.activation_scale import scale_activations
from ov_frontend.passes.fusion import fuse_kernel_regions
from ov_frontend.passes.merge_matrices import merge_matrices
from ov_frontend.progress import show_elapsed_time
from ov_frontend.runtime.backend.callbacks import prepare_for_callbacks
from ov_frontend.runtime.backend.device import Device, get_core
from ov_frontend.runtime.backend.disk_cache import DiskCache, load_or_compile_object
from ov_frontend.runtime.backend.memory_budget import select_weight_layout
from ov_frontend.runtime.backend.precision import (
    ACTIVATION_SCALE,
    Properties,
    merge_properties,
    select_instruction_set,
    select_kernel_properties,
)
from ov_frontend.runtime.backend.signal_stack import install_signal_stack
from ov_frontend.translate.converter import Converter, NodeHookFactory
from ov_frontend.translate.memory import ConstantCache

# For a model that runs once per token: pinning the threads again for each call costs more than it gains.
UNPINNED: Properties = {"ENABLE_CPU_PINNING": False}


@dataclass(frozen=True)
class Compiler:
    """Prepares the graphs of one model file for one device."""

    device: Device
    disk_cache: DiskCache | None = None
    passes: Sequence[Pass] = DEFAULT_PASSES
    create_node_hook: NodeHookFactory | None = None

    def __post_init__(self) -> None:
        install_signal_stack()

    def select_matmuls(self, graph: Graph) -> Self:
        """Return a compiler with the fastest matmuls for `graph`.

        Those are the JIT-compiled kernels if they are allowed and any applies, or else a layout that fits in memory.
        """
        isa = select_instruction_set(self.device)
        set_object_cache(load_or_compile_object if self.disk_cache else None)
        if not any(find_kernel(node, isa) for node in graph.nodes):
            return self._replace_target(weight_layout=select_weight_layout(graph, self.device.target.weight_layout))
        # A fused node splits a merged result at no cost.
        merge_all = partial(merge_matrices, max_elements=math.inf)
        passes = [merge_all if p is merge_matrices else p for p in self.passes]
        return replace(self._replace_target(instruction_set=isa), passes=passes)

    def _replace_target(self, **changes: Any) -> Self:
        return replace(self, device=replace(self.device, target=replace(self.device.target, **changes)))

    @property
    def fuses_kernels(self) -> bool:
        return self.device.target.instruction_set is not None

    def fuse_kernels(self, graph: Graph) -> Graph:
        """Return `graph` with fused nodes. Only sizes that are still symbolic count as tokens."""
        has_kernel = partial(find_kernel, isa=self.device.target.instruction_set)
        return fuse_kernel_regions(graph, has_kernel) if self.fuses_kernels else graph

    def allow_callbacks(self) -> AbstractContextManager[None]:
        """Return the context for a call to OpenVINO that may call back into a kernel's Python operation."""
        return prepare_for_callbacks() if self.device.target.instruction_set else nullcontext()

    def optimize_graph(self, graph: Graph) -> Graph:
        return apply_passes(graph, self.passes)

    def scale_activations(self, graph: Graph, activation_scale: int = ACTIVATION_SCALE) -> Graph:
        """Return a builder's graph with its residual stream scaled down, if the target may compute in f16."""
        return scale_activations(graph, activation_scale) if self.device.target.f16_safe else graph

    def create_converter(
        self,
        constants: ConstantCache | None = None,
        kv_pools: KVPools | None = None,
        state_slots: StateSlots | None = None,
    ) -> Converter:
        """Return a converter. The models that one converter produces share their constants."""
        target = self.device.target
        if self.fuses_kernels:
            translators = {FUSED_OP: partial(translate_fused_node, kv_pools=kv_pools, state_slots=state_slots)}
            target = replace(target, registry=target.registry.create_overlay(translators))
        return Converter(target, {} if constants is None else constants, self.create_node_hook)

    def compile_model(self, model: ov.Model, properties: Properties) -> ov.CompiledModel:
        """`properties` are the defaults for this model, which "exact" and the user's `config` override."""
        device = self.device
        properties = merge_properties(device, properties | select_kernel_properties(device, model))
        with device.translate_errors("compile"), show_elapsed_time("Compiling"), release_pages_periodically():
            # The CPU plugin compiles in about a second, and cannot import a model with paged attention.
            if self.disk_cache and device.device_type != "CPU":
                return self.disk_cache.load_or_compile_model(get_core(), model, device.name, properties)
            with self.allow_callbacks():
                return get_core().compile_model(model, device.name, properties)

    def check_finite(self, logits: Array) -> None:
        if not np.isfinite(logits).all():
            raise DeviceError(f"the logits on {self.device.name} are not finite: a weight is corrupt or overflows")
