"""An inference request that uses the JIT-compiled kernels, for a runner whose other models may use standard ops."""

from collections.abc import Callable, Mapping

import openvino as ov
from numpy.typing import ArrayLike

from op_table.ggml.graph import Graph
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.infer_request import InferRequest
from ov_frontend.runtime.backend.precision import Properties
from ov_frontend.runtime.backend.weight_cache import load_constants
from ov_frontend.translate.converter import Converter


class KernelRequest(InferRequest):
    def __init__(
        self,
        graph: Graph,
        compiler: Compiler,
        properties: Properties,
        create_model: Callable[[Converter, Graph], ov.Model] = Converter.convert_graph,
    ) -> None:
        """The device must compute in f32. Nodes are fused only if their token count is symbolic."""
        self._compiler = compiler = compiler.select_matmuls(graph)
        converter = compiler.create_converter(load_constants(graph, compiler))
        compiled_model = compiler.compile_model(create_model(converter, compiler.fuse_kernels(graph)), properties)
        compiled_model.constants = converter.constants  # they own its operations, and a caller may keep only the model
        super().__init__(compiled_model)

    def run_inference(self, inputs: Mapping[str, ArrayLike]) -> None:
        with self._compiler.allow_callbacks():
            super().run_inference(inputs)
