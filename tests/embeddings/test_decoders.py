import numpy as np
import pytest

import ov_frontend as ovf
from tests.embeddings.tiny_models import CLS, LAST, MEAN, RANK, TEXTS, compute_cosine_similarities
from tests.support.hybrids import write_hybrid
from tests.support.tiny_models import create_tiny_model_tensors, create_token_ids, write_tiny_model

OUTPUT_WEIGHT = create_tiny_model_tensors("qwen3")["output.weight"][0]
YES_TOKEN_ID = 5
NO_TOKEN_ID = 9
TEMPLATE = "<|im_start|>Q: {query} D: {document}<|im_end|>A:"


def write_reranker(path):
    settings = {"pooling_type": RANK, "classifier.output_labels": ["yes", "no"]}
    metadata = {"tokenizer.chat_template.rerank": TEMPLATE}
    return write_tiny_model(
        path, "qwen3", settings, metadata, {"cls.output.weight": OUTPUT_WEIGHT[[YES_TOKEN_ID, NO_TOKEN_ID]]}
    )


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("pooling_type", [MEAN, CLS, LAST, None])
def test_embedding_pools_final_hidden_states(tmp_path, pooling_type, static):
    path = write_tiny_model(tmp_path / "m.gguf", "qwen3", {"pooling_type": pooling_type})
    model = ovf.load(path, precision="exact", chunk=32, static=static)
    vectors = model.embed(TEXTS, normalize=False)
    for text, vector in zip(TEXTS, vectors, strict=True):
        logits = model.sequence().extend(model.tokenize(text), "all")
        expected = {MEAN: logits.mean(0), CLS: logits[0]}.get(pooling_type, logits[-1])
        np.testing.assert_allclose(OUTPUT_WEIGHT @ vector, expected, atol=1e-4)


@pytest.mark.parametrize("pooling", [MEAN, LAST])
def test_embeddings_match_llama_cpp(reference, tmp_path, pooling):
    path = write_tiny_model(
        tmp_path / "m.gguf", "qwen3", {"pooling_type": pooling}, {"tokenizer.ggml.add_eos_token": True}
    )
    expected = reference.compute_embeddings(path, TEXTS)
    np.testing.assert_allclose(ovf.load(path, precision="exact").embed(TEXTS, normalize=False), expected, atol=2e-2)
    assert compute_cosine_similarities(ovf.load(path).embed(TEXTS), expected).min() > 0.999


@pytest.mark.parametrize("architecture", ["mamba2", "qwen35"])
def test_recurrent_state_does_not_leak_between_texts(tmp_path, architecture):
    path = write_hybrid(tmp_path / "m.gguf", architecture)
    texts = [create_token_ids(count, seed) for seed, count in enumerate([3, 1, 3, 40, 5, 3, 1])]
    unchunked = ovf.load(path, precision="exact")
    unbatched = np.concatenate([unchunked.embed([text]) for text in texts])
    assert compute_cosine_similarities(unbatched[1:], unbatched[:-1]).max() < 0.99
    np.testing.assert_allclose(ovf.load(path, precision="exact", chunk=16).embed(texts), unbatched, atol=1e-4)


def test_reranker_score_is_probability_of_yes(tmp_path):
    model = ovf.load(write_reranker(tmp_path / "m.gguf"), precision="exact")
    for text, score in zip(TEXTS, model.rerank("why", TEXTS), strict=True):
        prompt = model.tokenize(TEMPLATE.format(query="why", document=text), parse_special=True)
        (logits,) = model.sequence().extend(prompt)
        assert score == pytest.approx(1 / (1 + np.exp(logits[NO_TOKEN_ID] - logits[YES_TOKEN_ID])), abs=1e-4)
    max_document_length = model.context - len(
        model.tokenize(TEMPLATE.format(query="why", document=""), parse_special=True)
    )
    assert model.rerank("why", ["x" * 999], truncate=True) == model.rerank("why", ["x" * max_document_length])
    with pytest.raises(ovf.InputError, match="is a reranker"):
        model.embed(["a"])


def test_rerank_scores_match_llama_cpp(reference, tmp_path):
    path = write_reranker(tmp_path / "m.gguf")
    expected = reference.compute_embeddings(path, [TEMPLATE.format(query="why", document=text) for text in TEXTS])[:, 0]
    np.testing.assert_allclose(ovf.load(path, precision="exact").rerank("why", TEXTS), expected, atol=5e-3)


def test_language_model_rejects_rerank_and_empty_text(tmp_path):
    model = ovf.load(write_tiny_model(tmp_path / "m.gguf"))
    with pytest.raises(ovf.InputError, match="no classifier"):
        model.rerank("q", ["a"])
    with pytest.raises(ovf.InputError, match=r"texts\[1\].*empty"):
        model.embed(["a", ""])
