"""Loaded models whose matmuls use the JIT-compiled kernels."""

import gc
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ov_frontend as ovf
from op_table.kernels import selection
from op_table.kernels.executable import Executable
from op_table.kernels.instruction_sets import NarrowDotProduct, VnniDotProduct
from op_table.kernels.operation import QuantizedMatMul
from ov_frontend.formats.cache_directory import get_cache_directory, list_cache_entries
from ov_frontend.runtime.backend import kernel_cache
from tests.support.adapters import create_lora_factors, write_adapter
from tests.support.graphs import compute_nmse, count_emitted_ops, count_executed_ops
from tests.support.tiny_models import create_tiny_model_tensors, create_token_ids, write_tiny_model

pytestmark = pytest.mark.usefixtures("host_isa")

TOKEN_IDS = create_token_ids(40)
MAX_NMSE = 2e-3  # from activations in 8 bits


@pytest.fixture
def path(tmp_path):
    return write_tiny_model(tmp_path / "model.gguf", type_name="q4_0")


def compute_logits(model):
    """Return the logits of a prefill and of single tokens after it."""
    sequence = model.sequence()
    return np.concatenate([sequence.extend(TOKEN_IDS[:37], "all"), *(sequence.extend([i]) for i in TOKEN_IDS[37:])])


def list_compiled_models(model):
    """With static shapes, a request calls one model for each layer."""
    requests = model.runner.models._requests.values()
    return [call.model for request in requests for call in getattr(request, "_calls", ())] or [model.compiled]


def uses_kernels(model):
    return not any(count_executed_ops(compiled)["FullyConnected"] for compiled in list_compiled_models(model))


def assert_close_to_exact(model, path, **options):
    assert compute_nmse(compute_logits(ovf.load(path, precision="exact", **options)), compute_logits(model)) < MAX_NMSE


@pytest.mark.parametrize("options", [{}, {"threads": 1}, {"threads": 3}, {"chunk": 7}])
def test_kernels_are_the_default(path, options):
    model = ovf.load(path, **options)
    assert uses_kernels(model)
    op_counts = count_executed_ops(model.compiled)
    assert [op_counts[name] for name in ("Reference", "PagedAttention", "RoPE", "RMS")] == [4, 2, 1, 0]
    assert_close_to_exact(model, path)


@pytest.mark.parametrize(
    "options",
    [
        {"kernels": "openvino"},
        {"precision": "exact"},
        {"static": True},
        {"config": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}},
        {"config": {"INFERENCE_PRECISION_HINT": "f32"}},
    ],
)
def test_options_that_select_standard_ops(path, options):
    assert not uses_kernels(ovf.load(path, **options))


def test_converted_model_has_only_standard_ops(path):
    assert "QuantizedMatMul" not in count_emitted_ops(ovf.convert(path))


def test_unknown_kernels_option_raises(path):
    with pytest.raises(ovf.InputError, match="kernels must be 'auto' or 'openvino', not 'jit'"):
        ovf.load(path, kernels="jit")


def test_adapter_and_tied_embeddings(tmp_path):
    path = write_tiny_model(tmp_path / "model.gguf", type_name="q8_0", tensors={"output.weight": None})
    weights = {"blk.0.attn_q.weight": create_tiny_model_tensors()["blk.0.attn_q.weight"][0]}
    lora = write_adapter(tmp_path / "adapter.gguf", create_lora_factors(weights, 2, 0))
    assert_close_to_exact(ovf.load(path, lora=lora), path, lora=lora)


def test_batches_and_speculation_select_the_likeliest_tokens(path):
    model = ovf.load(path)
    exact_model = ovf.load(path, precision="exact")
    prompts = [create_token_ids(3 + seed, seed) * 2 for seed in range(5)]
    options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    replies = model.generate_many(prompts, **options) + [model.generate(prompt, **options) for prompt in prompts]
    for prompt, reply in zip(prompts * 2, replies, strict=True):
        logits = exact_model.sequence().extend(prompt + reply.tokens[:-1], "all")[-8:]
        logits[:, list(model.tokenizer.end_tokens)] = -np.inf
        assert (logits.max(1) - logits[range(8), reply.tokens] < 0.2).all()  # rounding may break a near tie


def test_several_models_run_at_once(path):
    models = [ovf.load(path, threads=threads) for threads in (1, 2)]
    switch_interval = sys.getswitchinterval()
    expected = [compute_logits(model) for model in models]
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal(list(threads.map(compute_logits, models * 6)), expected * 6)
    assert sys.getswitchinterval() == pytest.approx(switch_interval)


@pytest.fixture
def reload_kernels():
    selection._compile_kernel.cache_clear()
    yield
    selection._compile_kernel.cache_clear()


def test_wrong_kernel_is_replaced_by_standard_ops(path, monkeypatch, caplog, reload_kernels):
    for dot_product in (NarrowDotProduct, VnniDotProduct):
        monkeypatch.setattr(dot_product, "add_products", lambda self, builder, total, *_: total)
    model = ovf.load(path)
    assert not uses_kernels(model)
    assert "is unavailable, so standard ops are used: its results" in caplog.text
    assert_close_to_exact(model, path)


def test_missing_thread_library_selects_standard_ops(path, monkeypatch, caplog, reload_kernels):
    def fail_to_load():
        raise OSError("no libtbb")

    monkeypatch.setattr("op_table.kernels.matrix.load_thread_library", fail_to_load)
    assert not uses_kernels(ovf.load(path))
    assert "no libtbb" in caplog.text


@pytest.fixture
def written_paths(monkeypatch):
    paths = []
    write_matrices = kernel_cache._write_matrices
    monkeypatch.setattr(kernel_cache, "_write_matrices", lambda *args: paths.append(args[1]) or write_matrices(*args))
    return paths


def test_packed_weights_come_from_the_cache_or_from_memory(path, written_paths, monkeypatch):
    expected = compute_logits(ovf.load(path))
    np.testing.assert_array_equal(compute_logits(ovf.load(path)), expected)
    monkeypatch.setenv("OV_FRONTEND_CACHE", str(path))  # not a directory
    np.testing.assert_array_equal(compute_logits(ovf.load(path)), expected)
    assert len(written_paths) == 1


@pytest.mark.parametrize("is_truncated", [False, True])
def test_corrupt_cache_entry_is_rebuilt(path, written_paths, is_truncated):
    expected = compute_logits(ovf.load(path))
    (entry,) = (entry for entry in list_cache_entries(get_cache_directory()) if entry.path.suffix == ".kernels")
    data = entry.path.read_bytes()
    entry.path.write_bytes(data[:-4000] + bytes(0 if is_truncated else 4000))
    np.testing.assert_array_equal(compute_logits(ovf.load(path)), expected)
    assert len(written_paths) == 2


def test_inference_creates_no_operation_and_close_frees_them_all(path, monkeypatch):
    operations = weakref.WeakValueDictionary()
    initialize = QuantizedMatMul.__init__
    monkeypatch.setattr(
        QuantizedMatMul, "__init__", lambda self, *args: initialize(self, *args) or operations.update({id(self): self})
    )
    gc.disable()
    try:
        model = ovf.load(path)
        count = len(operations)
        compute_logits(model)
        assert len(operations) == count > 0
        model.close()
        assert not operations
    finally:
        gc.enable()


def test_switch_interval_is_short_during_a_kernel(path, monkeypatch):
    model = ovf.load(path)
    intervals = []
    run_tokens = Executable.run_tokens
    monkeypatch.setattr(
        Executable, "run_tokens", lambda *args: intervals.append(sys.getswitchinterval()) or run_tokens(*args)
    )
    model.sequence().extend([1])
    assert max(intervals) < sys.getswitchinterval() / 10


def test_interrupt_during_a_kernel_is_a_keyboard_interrupt(path, monkeypatch):
    model = ovf.load(path)
    expected = compute_logits(model)
    run_tokens = Executable.run_tokens
    with monkeypatch.context() as patch:
        patch.setattr(Executable, "run_tokens", lambda *args: signal.raise_signal(signal.SIGINT) or run_tokens(*args))
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            model.generate(TOKEN_IDS)
        assert signal.signal(signal.SIGINT, previous_handler) is signal.default_int_handler
    np.testing.assert_array_equal(compute_logits(model), expected)


def test_explore_shows_the_operation_with_its_kernel_and_time(path, host_isa):
    (kernel,) = (k for k in ovf.explore.translation(path)["blk.0.ffn_down"].kernels if k.type == "QuantizedMatMul")
    assert kernel.implementation == f"q4_0_{host_isa.name}"
    timings = [row for row in ovf.explore.profile(path).table.rows if row.implementation == kernel.implementation]
    assert len(timings) == 9 and all(row.ms > 0 and "MUL_MAT" in row.op for row in timings)
    assert ovf.explore.compare(path).agrees
