import ctypes
import gc
import lzma
import subprocess
import sys

import numpy as np
import pytest

import ov_frontend as ovf
from ov_frontend.llama_cpp.backend import get_backend
from ov_frontend.llama_cpp.step_request import StepRequest
from ov_frontend.runtime.backend.shape_buckets import split_into_lengths
from tests.support.adapters import create_lora_factors, write_adapter
from tests.support.graphs import compute_nmse
from tests.support.hybrids import write_hybrid
from tests.support.tiny_models import create_token_ids, write_tiny_model

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
TOKEN_IDS = create_token_ids(600)


def load_with_both_graph_sources(path, **options):
    return [ovf.load(path, precision="exact", graphs=graphs, **options) for graphs in ("llama.cpp", "builders")]


@pytest.fixture(params=["attention", "granitehybrid"])
def attention_or_hybrid_path(request, model_path, tmp_path):
    return model_path if request.param == "attention" else write_hybrid(tmp_path / "hybrid.gguf", request.param)


def test_varying_lengths_need_four_compilations(model_path):
    llama_cpp_model, builder_model = load_with_both_graph_sources(model_path)
    llama_cpp_sequence = llama_cpp_model.sequence()
    builder_sequence = builder_model.sequence()
    start = 0
    for length in (3, 1, 40, 200, 17, 1, 270, 2, 1):
        token_ids = TOKEN_IDS[start : start + length]
        start = start + length
        assert compute_nmse(builder_sequence.extend(token_ids), llama_cpp_sequence.extend(token_ids)) < 1e-8
    assert llama_cpp_model.n_compilations == 4


def test_full_context_matches_builder(model_path):
    actual, expected = (
        model.sequence().extend(TOKEN_IDS[:23], "all") for model in load_with_both_graph_sources(model_path, context=23)
    )
    assert compute_nmse(expected, actual) < 1e-8


def test_sequences_are_independent_and_can_be_saved(attention_or_hybrid_path, tmp_path):
    llama_cpp_model, builder_model = load_with_both_graph_sources(attention_or_hybrid_path, chunk=4)
    expected = builder_model.sequence().extend(TOKEN_IDS[:12], "all")
    first = llama_cpp_model.sequence()
    other = llama_cpp_model.sequence()
    first.extend(TOKEN_IDS[:9])
    other.extend(TOKEN_IDS[20:25])
    first.save(tmp_path / "saved")
    for sequence in (first, llama_cpp_model.sequence(tmp_path / "saved")):
        assert compute_nmse(expected[9:], sequence.extend(TOKEN_IDS[9:12], "all")) < 1e-8
    with pytest.raises(ovf.InputError, match="another model"):
        builder_model.sequence(tmp_path / "saved")


def test_chats_and_shared_prefixes_reuse_cache(attention_or_hybrid_path):
    replies = []
    for model in load_with_both_graph_sources(attention_or_hybrid_path, chunk=16):
        messages = [{"role": "user", "content": "Tell me about the river."}]
        first = model.chat(messages, **GREEDY)
        second = model.chat([*messages, {"role": "assistant", "content": "No."}, *messages], **GREEDY)
        batch_replies = model.generate_many(
            [TOKEN_IDS[:20] + TOKEN_IDS[30:33], TOKEN_IDS[:20] + TOKEN_IDS[50:90], TOKEN_IDS[:20] + TOKEN_IDS[7:9]],
            **GREEDY,
        )
        assert second.timings.cached_tokens > 0
        assert batch_replies[1].timings.cached_tokens > 0
        replies.append([reply.tokens for reply in (first, second, *batch_replies)])
    assert replies[0] == replies[1]


def test_forked_sequence_has_independent_cache(attention_or_hybrid_path):
    model, _ = load_with_both_graph_sources(attention_or_hybrid_path, chunk=4)
    source = model.sequence()
    copy = model.sequence()
    source.extend(TOKEN_IDS[:8])
    copy._state = model.runner.cache.fork_sequence(source._state, 8)
    expected = source.extend(TOKEN_IDS[8:12])
    assert compute_nmse(expected, copy.extend(TOKEN_IDS[8:12])) < 1e-12


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_callback_exception_propagates_and_preserves_state(attention_or_hybrid_path, monkeypatch, error):
    model = ovf.load(attention_or_hybrid_path, precision="exact", graphs="llama.cpp", chunk=15)
    expected = model.sequence().extend(TOKEN_IDS[:8])
    sequence = model.sequence()
    run_step = StepRequest.run_step
    calls = []
    sequence.extend(TOKEN_IDS[:2])

    def fail_on_second_call(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise error
        run_step(*arguments)

    monkeypatch.setattr(StepRequest, "run_step", fail_on_second_call)
    with pytest.raises(error):
        sequence.extend(TOKEN_IDS[2:8])
    assert compute_nmse(expected, sequence.extend(TOKEN_IDS[2:8])) < 1e-8


def test_node_on_ggml_cpu_backend_raises_unsupported_error(model_path, llama_directory, monkeypatch):
    backend = get_backend(llama_directory.resolve())
    supports_all_but_get_rows = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_void_p)(
        lambda _, node: backend.llama.ggml_op_desc(node) != b"GET_ROWS"
    )
    monkeypatch.setattr(backend.device, "supports_op", ctypes.cast(supports_all_but_get_rows, ctypes.c_void_p).value)
    with pytest.raises(ovf.UnsupportedError, match="ggml's CPU backend"):
        ovf.load(model_path, graphs="llama.cpp")


def test_deleted_sequence_frees_its_buffers(model_path, llama_directory):
    model = ovf.load(model_path, graphs="llama.cpp")
    buffers = get_backend(llama_directory.resolve())._memory
    gc.collect()
    initial_count = len(buffers)
    sequence = model.sequence()
    sequence.extend(TOKEN_IDS[:1])
    assert len(buffers) > initial_count
    del sequence
    assert len(buffers) == initial_count


def test_lora_adapter_matches_builder(model_path, tmp_path):
    metadata = {"general.architecture": "llama", "adapter.lora.alpha": 4.0}
    adapter = write_adapter(
        tmp_path / "a.gguf", create_lora_factors({"blk.0.attn_q.weight": np.ones((64, 64))}, 2), metadata
    )
    actual, expected = (
        model.sequence().extend(TOKEN_IDS[:9])
        for model in load_with_both_graph_sources(model_path, lora=[(adapter, 0.5)])
    )
    assert compute_nmse(expected, actual) < 1e-8
    assert compute_nmse(ovf.load(model_path, precision="exact").sequence().extend(TOKEN_IDS[:9]), actual) > 1e-3


def test_architecture_without_builder_falls_back_to_llama_cpp(model_path, tmp_path, caplog):
    path = write_tiny_model(tmp_path / "x.gguf", "xverse")  # xverse has the same graph as llama
    logits = ovf.load(path, precision="exact").sequence().extend(TOKEN_IDS[:9])
    assert "'xverse' has no builder" in caplog.text
    assert compute_nmse(ovf.load(model_path, precision="exact").sequence().extend(TOKEN_IDS[:9]), logits) < 1e-8
    with pytest.raises(ovf.UnsupportedError, match="'xverse' is not supported"):
        ovf.load(path, graphs="builders")


def test_unsupported_options_and_files_raise_errors(model_path, tmp_path):
    with pytest.raises(ovf.UnsupportedError, match="cannot embed"):
        ovf.load(model_path, graphs="llama.cpp").embed(["a"])
    with pytest.raises(ovf.UnsupportedError, match="cannot speculate"):
        ovf.load(model_path, graphs="llama.cpp", draft=model_path)
    with pytest.raises(ovf.UnsupportedError, match="static=True"):
        ovf.load(model_path, graphs="llama.cpp", static=True)
    with pytest.raises(ovf.UnsupportedError, match="wombat"):
        ovf.load(write_tiny_model(tmp_path / "w.gguf", "wombat"))
    with pytest.raises(ovf.FormatError, match=r"blk\.1\.ffn_up"):
        ovf.load(write_tiny_model(tmp_path / "d.gguf", tensors={"blk.1.ffn_up.weight": None}), graphs="llama.cpp")
    with pytest.raises(ovf.InputError, match="graphs must be"):
        ovf.load(model_path, graphs="whisper.cpp")


@pytest.mark.parametrize("name", ["minilm-Q8_0", "flan-t5-Q8_0"])
def test_encoder_raises_unsupported_error(peers, llama_directory, name):
    if not (path := peers / f"models/{name}.gguf").exists():
        pytest.skip(f"requires models/{path.name} in OV_FRONTEND_PEERS")
    with pytest.raises(ovf.UnsupportedError, match="not a causal decoder"):
        ovf.load(path, graphs="llama.cpp")


def test_run_command_matches_builder(model_path):
    arguments = ["run", model_path, "hello", "--graphs", "llama.cpp", "--raw", "--temp", "0", "--ignore-eos", "-n", "6"]
    command = [sys.executable, "-X", "utf8", "-m", "ov_frontend", *arguments, "--precision", "exact"]
    process = subprocess.run(command, capture_output=True, check=True)
    assert process.stdout.decode() == ovf.load(model_path, precision="exact").generate("hello", **GREEDY).text + "\n"


def test_per_context_constants_do_not_cause_recompilation(corpus, llama_directory, tmp_path):
    path = tmp_path / "tiny.gguf"
    path.write_bytes(lzma.decompress((corpus / "models/deepseek32-moe.gguf.xz").read_bytes()))
    model = ovf.load(path, precision="exact")
    sequences = [model.sequence() for _ in range(3)]
    first, *others = (sequence.extend([5]) for sequence in sequences)
    assert all((first == other).all() for other in others)
    assert model.n_compilations == 1


def test_corpus_models_match_references(corpus, llama_directory):
    cases = [corpus / f"models/{name}.gguf.xz" for name in ("grok-moe", "deepseek32-moe", "plamo2-dense")]
    command = [sys.executable, corpus / "judge.py", "--graphs", "llama.cpp", *cases]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout


@pytest.mark.parametrize(
    ("n_tokens", "max_padding", "lengths"),
    [(1, 99, [1]), (2, 99, [16]), (20, 99, [16, 16]), (40, 99, [64]), (65, 99, [64, 1]), (19, 0, [16, 1, 1, 1])],
)
def test_batches_are_split_into_fixed_lengths(n_tokens, max_padding, lengths):
    assert list(split_into_lengths(n_tokens, (1, 16, 64), max_padding)) == lengths


def test_default_precision_distinguishes_large_positions(tmp_path, llama_directory):
    path = write_tiny_model(tmp_path / "q.gguf", settings={"context_length": 4096}, type_name="q4_0")
    token_ids = create_token_ids(2100)
    models = [ovf.load(path, graphs="llama.cpp"), ovf.load(path, precision="exact")]
    actual, expected = (
        np.concatenate([*map(model.sequence().extend, (token_ids[:2097], token_ids[2097:2099], token_ids[2099:]))])
        for model in models
    )
    assert compute_nmse(expected, actual) < 2e-3
