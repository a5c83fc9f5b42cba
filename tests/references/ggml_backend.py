"""Runs a graph on ggml's CPU backend."""

import ctypes
from contextlib import ExitStack

import numpy as np

from op_table.ggml.graph import sort_topologically
from ov_frontend.llama_cpp import structs
from tests.references.bindings import load_llama_cpp

TENSOR_OVERHEAD_BYTES = 1024  # more than ggml's header, padding and graph entry for one tensor


def compute_graph(directory, graph, inputs):
    """Return the outputs of `graph`, which has no symbols. `inputs` maps a leaf's name to its values."""
    ggml = load_llama_cpp(directory)
    tensors = sort_topologically(graph.tensors, lambda tensor: (tensor.view_src, *tensor.src))
    memory_size = sum(tensor.nbytes + TENSOR_OVERHEAD_BYTES for tensor in tensors) + (1 << 16)
    memory = np.zeros(memory_size // 16 + 1, "c16")  # ggml needs 16-byte alignment
    with ExitStack() as stack:
        context = ggml.ggml_init(structs.GgmlInitParams(memory.nbytes, memory.ctypes.data, False))
        stack.callback(ggml.ggml_free, context)
        op_numbers = read_op_numbers(ggml, context)
        addresses = {}
        for tensor in tensors:
            addresses[tensor] = create_tensor(ggml, context, tensor, addresses, op_numbers)

        def get_contents(tensor):
            offset = structs.GgmlTensor.from_address(addresses[tensor]).data - memory.ctypes.data
            return memory.view("u1")[offset : offset + tensor.nbytes]

        for leaf in graph.leaves:
            if leaf.size:
                is_overridden = leaf.name in inputs
                get_contents(leaf)[:] = inputs[leaf.name].ravel().view("u1") if is_overridden else leaf.read_bytes()
        c_graph = ggml.ggml_new_graph_custom(context, len(tensors), False)
        for node in graph.nodes:
            ggml.ggml_graph_add_node(c_graph, addresses[node])
        backend = create_cpu_backend(ggml)
        stack.callback(ggml.ggml_backend_free, backend)
        status = ggml.ggml_backend_graph_compute(backend, c_graph)
        assert status == 0, f"ggml_backend_graph_compute returned {status}"
        return [
            np.ndarray(output.shape, output.type.dtype, get_contents(output), strides=output.nb[::-1]).copy()
            for output in graph.outputs
        ]


def read_op_numbers(ggml, context):
    """Return a dict from op name to `enum ggml_op` value. ggml exports no count, but GLU is its last op."""
    glu_node = ggml.ggml_reglu(context, ggml.ggml_new_tensor_4d(context, 0, 2, 1, 1, 1))
    op_count = structs.GgmlTensor.from_address(glu_node).op + 1
    return {ggml.ggml_op_name(number).decode(): number for number in range(op_count)}


def create_tensor(ggml, context, tensor, addresses, op_numbers):
    """Return the address of a ggml_tensor equal to `tensor`, whose operands are already in `addresses`."""
    if tensor.view_src:
        address = ggml.ggml_view_1d(context, addresses[tensor.view_src], 0, tensor.view_offs)
    else:
        address = ggml.ggml_new_tensor_4d(context, tensor.type.id, *tensor.ne)
    fields = structs.GgmlTensor.from_address(address)
    fields.type = tensor.type.id
    fields.ne[:] = tensor.ne
    fields.nb[:] = tensor.nb
    fields.op = op_numbers.get(tensor.op, op_numbers["GLU" if "GLU" in tensor.op else "UNARY"])
    fields.op_params[:] = tensor.op_params
    fields.flags = structs.COMPUTE_FLAG
    for index, operand in enumerate(tensor.src):
        fields.src[index] = addresses.get(operand)
    if tensor.op == "CPY" and not fields.src[1]:  # in ggml, a cast is a CPY whose destination is itself
        fields.src[1] = address
    assert ggml.ggml_op_desc(address).decode() == tensor.op, f"ggml has no op {tensor.op}"
    assert ggml.ggml_type_name(fields.type).decode() == tensor.type.name, f"ggml has no type {tensor.type}"
    return address


def create_cpu_backend(ggml):
    """Return a single-threaded CPU backend, so that the order of summation is the same in every recording."""
    device = ggml.ggml_backend_dev_by_type(structs.CPU_DEVICE)
    backend = ggml.ggml_backend_dev_init(device, None)
    registry = ggml.ggml_backend_dev_backend_reg(device)
    setter_address = ggml.ggml_backend_reg_get_proc_address(registry, b"ggml_backend_set_n_threads")
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)(setter_address)(backend, 1)
    return backend
