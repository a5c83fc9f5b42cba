from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openvino as ov
import pytest

import ov_frontend as ovf
from tests.embeddings.tiny_models import (
    CLS,
    CONTEXT_LENGTH,
    LAST,
    MEAN,
    N_EMBD,
    RANK,
    TEXTS,
    compute_cosine_similarities,
    create_bert_tensors,
    write_bert,
)
from tests.references import llama_model

POOLING_FUNCTIONS = {MEAN: lambda rows: rows.mean(0), CLS: lambda rows: rows[0], LAST: lambda rows: rows[-1]}


def run_converted_model(path, ids, token_type_ids=None):
    compiled = ov.Core().compile_model(ovf.convert(path, "exact"), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    inputs = {"input_ids": ids, "attention_mask": [1] * len(ids), "token_type_ids": token_type_ids or [0] * len(ids)}
    return compiled({name: np.array([values]) for name, values in inputs.items()})


@pytest.mark.parametrize("pooling", [MEAN, CLS, LAST])
@pytest.mark.parametrize(("architecture", "n_types"), [("bert", 2), ("bert", 1), ("nomic-bert", 2)])
def test_embeddings_match_llama_cpp(reference, tmp_path, architecture, n_types, pooling):
    path = write_bert(tmp_path / "m.gguf", architecture, {"pooling_type": pooling}, n_types=n_types)
    vectors = ovf.load(path, precision="exact").embed(TEXTS, normalize=False)
    np.testing.assert_allclose(vectors, reference.compute_embeddings(path, TEXTS), atol=5e-3)


def test_minilm_matches_llama_cpp_at_default_precision(peers):
    path = peers / "models/minilm-F16.gguf"
    texts = [*TEXTS, "The [SEP] is read as a token.", "A long text about many things. " * 60]
    assert (
        compute_cosine_similarities(
            ovf.load(path).embed(texts), llama_model.compute_embeddings(peers / "llama/bin", path, texts)
        ).min()
        > 0.999
    )


@pytest.mark.parametrize("pooling_type", [MEAN, CLS, LAST, 0, None])
def test_pooling_type_is_read_from_file_and_defaults_to_mean(tmp_path, pooling_type):
    model = ovf.load(write_bert(tmp_path / "m.gguf", settings={"pooling_type": pooling_type}), precision="exact")
    outputs = run_converted_model(model.path, model.tokenize(TEXTS[0]))
    expected = POOLING_FUNCTIONS[pooling_type or MEAN](outputs["last_hidden_state"][0])
    np.testing.assert_allclose(model.embed(TEXTS, normalize=False)[0], expected, atol=1e-5)
    np.testing.assert_allclose(outputs["sentence_embedding"][0], expected, atol=1e-5)


@pytest.mark.parametrize("architecture", ["bert", "nomic-bert"])
def test_embedding_is_independent_of_batch_and_static_padding(tmp_path, architecture):
    path = write_bert(tmp_path / "m.gguf", architecture)
    model, static = (ovf.load(path, precision="exact", static=static) for static in (False, True))
    unbatched = np.array([model.embed(text) for text in TEXTS])
    assert compute_cosine_similarities(unbatched[1:], unbatched[:-1]).max() < 0.999
    np.testing.assert_allclose(model.embed(TEXTS * 20), np.tile(unbatched, (20, 1)), atol=1e-6)
    np.testing.assert_allclose(static.embed(TEXTS), unbatched, atol=1e-5)
    assert all(port.partial_shape.is_static for port in static.compiled.inputs)


def test_quantized_embeddings_match_exact_precision(tmp_path):
    path = write_bert(tmp_path / "m.gguf", type_name="q4_0")
    assert (
        compute_cosine_similarities(ovf.load(path).embed(TEXTS), ovf.load(path, precision="exact").embed(TEXTS)).min()
        > 0.9995
    )


def test_embed_accepts_iterators_arrays_and_token_ids(bert):
    vectors = bert.embed(TEXTS)
    assert (vectors.dtype, vectors.shape) == (np.float32, (len(TEXTS), bert.n_embd))
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-6)
    for texts in (iter(TEXTS), np.array(TEXTS), [bert.tokenize(text) for text in TEXTS]):
        np.testing.assert_array_equal(bert.embed(texts), vectors)
    assert (bert.embed([]).shape, bert.embed("").shape) == ((0, N_EMBD), (N_EMBD,))


def test_embed_is_thread_safe(bert):
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(list(pool.map(bert.embed, TEXTS * 4)), bert.embed(TEXTS * 4), atol=1e-6)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (None, "list of texts, not NoneType"),
        (b"bytes", "list of texts, not bytes"),
        ({"a", "b"}, "list of texts, not set"),
        (["a", None], r"texts\[1\].*NoneType"),
        ([1, 2], r"texts\[0\].*int"),
        ([["a", "b"]], r"texts\[0\].*token ids"),
        ([[]], r"texts\[0\].*empty"),
        ([[10**6]], "outside the vocabulary"),
        (
            ["a", "x" * CONTEXT_LENGTH],
            rf"texts\[1\].*{CONTEXT_LENGTH + 2} tokens.*context of {CONTEXT_LENGTH}.*truncate",
        ),
    ],
)
def test_invalid_texts_raise_input_error(bert, texts, message):
    with pytest.raises(ovf.InputError, match=message):
        bert.embed(texts)


def test_truncation_keeps_eos_token(bert):
    np.testing.assert_array_equal(bert.embed("x" * 999, truncate=True), bert.embed("x" * (CONTEXT_LENGTH - 2)))


@pytest.mark.parametrize("method", ["generate", "chat", "stream", "generate_many", "sequence", "transcribe"])
def test_unsupported_method_error_lists_encoder_methods(bert, method):
    with pytest.raises(ovf.InputError, match="can embed or rerank"):
        getattr(bert, method)("hello")


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ({"settings": {"pooling_type": 7}}, "pooling_type"),
        ({"settings": {"attention.causal": True}}, "attention.causal"),
        ({"settings": {"attention.causal": None}}, "attention.causal"),
        ({"settings": {"classifier.activation": "relu"}, "n_labels": 1}, "classifier.activation"),
        ({"tensors": {"dense_2.weight": np.ones((8, N_EMBD))}}, "dense_2.weight"),
        ({"tensors": {"blk.0.attn_q_norm.weight": np.ones(N_EMBD)}}, "attn_q_norm"),
    ],
)
def test_unsupported_setting_or_tensor_raises(tmp_path, overrides, name):
    with pytest.raises(ovf.UnsupportedError, match=name):
        ovf.load(write_bert(tmp_path / "m.gguf", **overrides))


def test_context_beyond_position_embeddings_raises(bert_file):
    with pytest.raises(ovf.InputError, match=f"only {CONTEXT_LENGTH} positions"):
        ovf.load(bert_file, context=CONTEXT_LENGTH + 1)


def test_nan_weight_raises_device_error(tmp_path):
    path = write_bert(tmp_path / "m.gguf", tensors={"blk.1.ffn_down.bias": np.full(N_EMBD, np.nan)})
    with pytest.raises(ovf.DeviceError, match="not finite"):
        ovf.load(path).embed(["a"])


@pytest.mark.parametrize("static", [False, True])
def test_rerank_uses_two_token_types_and_pooler(tmp_path, static):
    model = ovf.load(write_bert(tmp_path / "m.gguf", settings={"pooling_type": RANK}, n_labels=1), static=static)
    query_ids = model.tokenize("query")
    document_ids = model.tokenize("text")[1:]
    states = run_converted_model(model.path, query_ids + document_ids, [0] * len(query_ids) + [1] * len(document_ids))[
        "last_hidden_state"
    ]
    head = create_bert_tensors(n_labels=1)
    pooled = np.tanh(head["cls.weight"][0] @ states[0, 0] + head["cls.bias"])
    expected = head["cls.output.weight"][0] @ pooled + head["cls.output.bias"]
    scores = model.rerank("query", ["another, longer text", "text"])
    assert (scores.dtype, scores.shape, model.rerank("query", []).shape) == (np.float32, (2,), (0,))
    np.testing.assert_allclose(scores[1:], expected, atol=1e-4)
    with pytest.raises(ovf.InputError, match="is a reranker"):
        model.embed(["a"])


def test_rerank_scores_match_llama_cpp_with_one_token_type(reference, tmp_path):
    path = write_bert(tmp_path / "m.gguf", settings={"pooling_type": RANK}, n_labels=1, n_types=1)
    expected = reference.compute_embeddings(path, [f"query<|im_end|>{text}" for text in TEXTS])[:, 0]
    np.testing.assert_allclose(ovf.load(path).rerank("query", TEXTS), expected, atol=5e-3)


def test_rerank_truncates_and_validates_input(tmp_path):
    model = ovf.load(write_bert(tmp_path / "m.gguf", n_labels=3))
    truncated_scores = model.rerank("q", ["x" * 999], truncate=True)
    assert truncated_scores.shape == (1, 3)
    np.testing.assert_array_equal(truncated_scores, model.rerank("q", ["x" * (CONTEXT_LENGTH - 4)]))
    for query, documents, message in [
        ("q", "text", "documents must be a list"),
        (["q"], ["text"], "query must be a str"),
        ("q" * CONTEXT_LENGTH, ["text"], "cannot be truncated"),
    ]:
        with pytest.raises(ovf.InputError, match=message):
            model.rerank(query, documents, truncate=True)


def test_rerank_without_classifier_or_pooler_raises(bert, tmp_path):
    with pytest.raises(ovf.InputError, match="no classifier"):
        bert.rerank("q", ["a"])
    path = write_bert(tmp_path / "m.gguf", tensors={"cls.weight": None, "cls.bias": None}, n_labels=1)
    with pytest.raises(ovf.UnsupportedError, match=r"lacks the pooler.*cls\.weight"):
        ovf.load(path).rerank("q", ["a"])
