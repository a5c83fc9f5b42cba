"""The attention kernel, against a direct computation in f64."""

import numpy as np
import pytest

from op_table.kernels.executable import Executable
from op_table.kernels.kv_pools import BLOCK_TOKENS, KVPools
from op_table.kernels.program import ATTENTION, AttentionShape, Operand, Program, Space, Step

pytestmark = pytest.mark.usefixtures("host_isa")

BLOCK_COUNT = 60
SCALE = 0.4


class AttentionLayer:
    def __init__(self, shape, window=0, sinks=None):
        head_count, kv_head_count, key_size, value_size = self.shape = shape
        self.sinks = np.full(head_count, -np.inf) if sinks is None else sinks
        self.row_shapes = [(head_count, key_size), (kv_head_count, key_size), (kv_head_count, value_size)]
        self.kv_pools = KVPools(self.row_shapes[1:])
        # NaN in the rows that no token has written shows any use of them.
        self.pools = [
            np.full((BLOCK_COUNT, count, BLOCK_TOKENS, size), np.nan, "f2") for count, size in self.row_shapes[1:]
        ]
        self.kv_pools.set_pools(self.pools)
        inputs = [Operand(Space.INPUT, index, 0, size) for index, (_, size) in enumerate([*self.row_shapes, (1, 2)])]
        operands = Operand(Space.OUTPUT, 0, 0, value_size), *inputs, Operand(Space.CONSTANT, 0, 0, 1)
        step = Step(ATTENTION, head_count, value_size, operands, (0, window, SCALE), shape=shape)
        program = Program((step,), (*(count * size for count, size in self.row_shapes), 2), (head_count * value_size,))
        self.executable = Executable(program, [], [self.sinks], self.kv_pools)

    def run_tokens(self, heads, cache_rows):
        output = np.full((len(cache_rows), self.shape.head_count, self.shape.value_size), np.nan, "f4")
        self.executable.run_tokens([*heads, np.array(cache_rows, "i4"), output])
        return output


def compute_attention(queries, keys, values, window, sinks):
    keys, values = (x.astype("f2").astype("f8").repeat(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
    distances = np.subtract.outer(*[np.arange(len(keys))] * 2)
    is_visible = (distances >= 0) & (distances < (window or len(keys)))
    scores = np.where(is_visible, queries.swapaxes(0, 1) @ keys.transpose(1, 2, 0) * SCALE, -np.inf)
    weights = np.exp(scores) / (np.exp(scores).sum(2, keepdims=True) + np.exp(sinks)[:, None, None])
    return (weights @ values.swapaxes(0, 1)).swapaxes(0, 1)


@pytest.mark.parametrize(
    ("shape", "window", "has_sinks"),
    [((2, 2, 64, 64), 0, False), ((9, 3, 16, 40), 0, True), ((8, 1, 24, 8), 70, True), ((10, 2, 8, 128), 5, False)],
)
def test_sequences_match_the_direct_computation(shape, window, has_sinks):
    random = np.random.default_rng(0)
    layer = AttentionLayer(AttentionShape(*shape), window, random.standard_normal(shape[0]) if has_sinks else None)
    layer.kv_pools.set_block_table(random.permutation(BLOCK_COUNT).tolist())
    lengths = {0: 700, 25: 45}  # by the start of the sequence's blocks in the table
    sequences = [[random.standard_normal((n, *row), "f4") for row in layer.row_shapes] for n in lengths.values()]
    heads = [np.concatenate(parts) for parts in zip(*sequences, strict=True)]
    cache_rows = [(index, start) for start, length in lengths.items() for index in range(length)]
    actual = layer.run_tokens(heads, cache_rows)
    expected = np.concatenate([compute_attention(*sequence, window, layer.sinks) for sequence in sequences])
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    alone = layer.run_tokens([x[650:651] for x in heads], cache_rows[650:651])
    np.testing.assert_array_equal(alone[0], actual[650])


@pytest.fixture
def layer():
    return AttentionLayer(AttentionShape(2, 2, 64, 64))


@pytest.mark.parametrize("cache_row", [(32, 0), (0, 1), (-1, 0), (0, -1)])
def test_row_outside_the_block_table_touches_no_memory(layer, cache_row):
    layer.kv_pools.set_block_table([0])
    assert not layer.run_tokens([np.ones((1, *row), "f4") for row in layer.row_shapes], [cache_row]).any()
    assert np.isnan(layer.pools).all()


def test_nan_in_a_key_reaches_the_output(layer):
    layer.kv_pools.set_block_table([0, 1, 2, 3])
    queries, keys, values = (np.ones((100, *row), "f4") for row in layer.row_shapes)
    keys[70, 0, 3] = np.nan
    is_nan = np.isnan(layer.run_tokens([queries, keys, values], [(index, 0) for index in range(100)])).all(2)
    assert is_nan[70:, 0].all() and is_nan.sum() == 30


def test_invalid_pools_and_blocks_are_rejected(layer):
    for block_index in (-1, BLOCK_COUNT):
        with pytest.raises(ValueError, match="outside the 60 blocks"):
            layer.kv_pools.set_block_table([block_index])
    for pool in (layer.pools[1][1:], layer.pools[1].astype("f4"), layer.pools[1][::-1]):
        with pytest.raises(ValueError, match="must be contiguous f16 arrays"):
            layer.kv_pools.set_pools([layer.pools[0], pool])
