"""Random chains of views and writes on one buffer, against NumPy's strided arrays."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import ov_frontend as ovf
from op_table import ggml
from tests.support.graphs import compile_for_cpu, convert_graph, count_emitted_ops, create_leaf


def apply_random_views(rng, tensor, array):
    """Apply the same random chain of views to `tensor` and to the equivalent NumPy `array`, and return both."""
    for _ in range(rng.integers(1, 5)):
        view_type = rng.choice(["slice", "slice", "permute", "reshape", "strided"])
        if view_type == "permute":
            axes = rng.permutation(4).tolist()
            tensor = ggml.permute(tensor, *axes)
            array = array.transpose([3 - axes.index(3 - i) for i in range(4)])
        elif view_type == "reshape" and array.flags.c_contiguous:
            ne = []
            remaining_size = array.size
            for _ in range(3):
                ne.append(int(rng.choice([n for n in range(1, remaining_size + 1) if remaining_size % n == 0][:6])))
                remaining_size //= ne[-1]
            tensor = ggml.reshape(tensor, *ne, remaining_size)
            array = array.reshape(remaining_size, *ne[::-1])
        elif view_type == "slice" and tensor.nb[0] == 4:  # the rows of a ggml view are contiguous
            starts = [int(rng.integers(n)) * (rng.random() < 0.5) for n in array.shape]
            steps = [int(rng.integers(1, 3)) for _ in range(3)] + [1]
            stops = [
                n - int(rng.integers(n - s)) * (rng.random() < 0.5) for s, n in zip(starts, array.shape, strict=True)
            ]
            array = array[tuple(map(slice, starts, stops, steps, strict=False))]
            nb = [stride * step for stride, step in zip(tensor.nb, steps[::-1], strict=True)]
            offset = sum(stride * start for stride, start in zip(tensor.nb, starts[::-1], strict=True))
            tensor = ggml.view_4d(tensor, *array.shape[::-1], *nb[1:], offset)
        elif view_type == "strided" and array.flags.c_contiguous:  # rows that overlap, wrap or do not nest
            ne = rng.integers(1, 5, 3).tolist()
            nb = rng.integers(0, 30, 2).tolist()
            if (max_start := array.size - ne[0] - (ne[1] - 1) * nb[0] - (ne[2] - 1) * nb[1]) >= 0:
                start = int(rng.integers(max_start + 1))
                tensor = ggml.view_3d(tensor, *ne, 4 * nb[0], 4 * nb[1], 4 * start)
                array = as_strided(array.reshape(-1)[start:], (1, *ne[::-1]), (0, 4 * nb[1], 4 * nb[0], 4))
    return tensor, array


@pytest.mark.parametrize("seed", range(120))
def test_random_reads_and_writes_match_numpy(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 7, 4).tolist())
    memory = np.arange(math.prod(shape), dtype="f4").reshape(shape)
    leaf_options = [{"role": "state"}, {"role": "weight"}, {"cache": "slots"}, {"role": "input"}]
    buffer = create_leaf(memory, **leaf_options[seed % 4])
    buffer = ggml.scale(buffer, 1) if seed % 4 == 3 else buffer
    reads = []
    expected_reads = []
    writes = []
    for step in range(8):
        tensor, array = apply_random_views(rng, buffer, memory)
        action = rng.choice(["read", "copy", "in place"]) if np.unique(array).size == array.size else "read"
        if action == "read":
            reads.append(ggml.cont(tensor))
            expected_reads.append(array.copy())
        elif action == "copy":
            array[...] = update = np.arange(array.size, dtype="f4").reshape(array.shape) + 2000 * (step + 1)
            writes.append(ggml.cpy(create_leaf(update.reshape(-1)), tensor))
        else:
            array += 2.0 ** -(step + 1)
            writes.append(ggml.in_place(ggml.scale(tensor, 1, 2.0 ** -(step + 1))))
    results = ovf.run(ovf.Graph.of(*reads, buffer, writes=writes), precision="exact")
    for actual, expected in zip(results, [*expected_reads, memory], strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("seed", range(40))
def test_view_at_runtime_offset_matches_numpy(seed):
    rng = np.random.default_rng(seed)
    width, row_count, offset_stride = rng.integers(1, 7, 3).tolist()
    stride = width + int(rng.integers(0, 9))
    max_offset = int(rng.integers(1, 6))
    memory = np.arange(stride * (row_count + 30), dtype="f4")
    buffer = create_leaf(memory, "buffer", "state")
    offset_symbol = ggml.symbol("offset", max=max_offset if seed % 2 else None)
    view = ggml.view_2d(buffer, width, row_count, 4 * stride, 4 * offset_stride * offset_symbol)
    before = ggml.cont(view)
    model = compile_for_cpu(ovf.Graph.of(before, writes=[ggml.cpy(ggml.scale(before, -1), view)]))
    for offset in range(max_offset + 1):
        after = memory.copy()
        window = as_strided(after[offset_stride * offset :], (row_count, width), (4 * stride, 4))
        actual = model({"buffer": memory.reshape(1, 1, 1, -1), "offset": np.array(offset, "i4")})
        np.testing.assert_array_equal(actual[0][0, 0], window)
        window *= -1
        np.testing.assert_array_equal(actual[1].ravel(), after)


@pytest.mark.parametrize(
    ("build_view", "expected_ops"),
    [
        (lambda x: ggml.reshape(ggml.reshape(x, 24), 6, 4), set()),
        (lambda x: ggml.reshape(x, 12, 2), {"Reshape"}),
        (ggml.transpose, {"Transpose"}),
        (lambda x: ggml.view_2d(x, 2, 3, 24, 28), {"Reshape", "Slice"}),
        (lambda x: ggml.view_2d(x, 4, 3, 8, 0), {"Reshape", "Gather", "Add", "Multiply"}),
    ],
)
def test_view_emits_minimal_ops(build_view, expected_ops):
    graph = ovf.Graph.of(ggml.relu(build_view(create_leaf(np.zeros((4, 6), "f4")))))
    assert set(count_emitted_ops(convert_graph(graph))) - {
        "Parameter",
        "Constant",
        "Result",
        "Relu",
        "Reshape",
    } == expected_ops - {"Reshape"}
