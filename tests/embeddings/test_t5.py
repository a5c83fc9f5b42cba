import numpy as np
import openvino as ov
import pytest

import ov_frontend as ovf
from tests.embeddings.tiny_models import CONTEXT_LENGTH, MEAN, N_EMBD, TEXTS, write_t5
from tests.references import llama_model
from tests.support.tiny_models import N_VOCAB

GREEDY = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return ovf.load(write_t5(tmp_path_factory.mktemp("t5") / "t5.gguf"), precision="exact", parallel=3)


def generate_with_llama_cpp(peers, path, prompt, max_tokens):
    token_ids, _ = llama_model.generate_t5_reply(peers / "llama/bin", path, prompt, max_tokens)
    return token_ids.tolist()


def get_logprobs(reply):
    return [entry.logprob for entry in reply.logprobs]


@pytest.mark.parametrize("gated", [True, False])
def test_encoder_matches_llama_cpp(reference, tmp_path, gated):
    path = write_t5(tmp_path / "m.gguf", "t5encoder", gated, settings={"pooling_type": MEAN})
    vectors = ovf.load(path, precision="exact").embed(TEXTS, normalize=False)
    np.testing.assert_allclose(vectors, reference.compute_embeddings(path, TEXTS), atol=1e-2)


@pytest.mark.parametrize("gated", [True, False])
def test_replies_match_llama_cpp(reference, tmp_path, gated):
    path = write_t5(tmp_path / "m.gguf", gated=gated)
    replies = ovf.load(path, precision="exact").generate_many(TEXTS[:4], temperature=0, max_tokens=20, logprobs=0)
    assert len({token for reply in replies for token in reply.tokens}) > 4
    for text, reply in zip(TEXTS[:4], replies, strict=True):
        expected_tokens, expected_logprobs = reference.generate_t5_reply(path, text, max_tokens=20)
        assert reply.tokens == expected_tokens.tolist()
        np.testing.assert_allclose(get_logprobs(reply), expected_logprobs, atol=1e-2)


def test_flan_t5_matches_llama_cpp_at_default_precision(peers):
    path = peers / "models/flan-t5-F16.gguf"
    prompt = "translate English to German: The house is old, but I like it."
    if not path.exists():
        pytest.skip(f"needs {path.name} among the real model files")
    assert ovf.load(path).generate(prompt, temperature=0).tokens == generate_with_llama_cpp(peers, path, prompt, 99)


def test_quantized_flan_t5_matches_llama_cpp_on_dequantized_weights(peers, tmp_path):
    """llama.cpp gets f32 weights: with Q8_0 it quantizes activations, and its reply to each prompt diverges."""
    path = peers / "models/flan-t5-Q8_0.gguf"
    dequantized_path = tmp_path / "f32.gguf"
    if not path.exists():
        pytest.skip(f"needs {path.name} among the real model files")
    llama_model.write_dequantized_model(peers / "llama/bin", path, dequantized_path)
    prompts = ["Describe a good breakfast.", "Write a review of a restaurant."]
    expected = [generate_with_llama_cpp(peers, dequantized_path, prompt, 32) for prompt in prompts]
    dequantized_path.unlink()
    replies = ovf.load(path, precision="exact").generate_many(prompts, temperature=0, max_tokens=32)
    assert [reply.tokens for reply in replies] == expected


def test_tied_embeddings_are_scaled_as_in_training(tmp_path):
    embeddings = np.random.default_rng(0).standard_normal((N_VOCAB, N_EMBD))
    results = []
    for name, output in (("tied", None), ("untied", embeddings / N_EMBD**0.5)):
        path = write_t5(tmp_path / name, tensors={"token_embd.weight": embeddings, "output.weight": output})
        results.append(get_logprobs(ovf.load(path, precision="exact").generate("hello", logprobs=0, **GREEDY)))
    np.testing.assert_allclose(*results, atol=1e-4)


def test_reply_is_independent_of_batch_and_static_padding(t5):
    options = GREEDY | {"logprobs": 0}
    unbatched = [t5.generate(text, **options) for text in TEXTS]
    assert len({tuple(reply.tokens) for reply in unbatched}) > 3
    static = ovf.load(t5.path, precision="exact", static=True)
    assert all(port.partial_shape.is_static for port in static.compiled.inputs)
    for model in (t5, static):
        for actual, expected in zip(model.generate_many(TEXTS, **options), unbatched, strict=True):
            assert actual.tokens == expected.tokens
            np.testing.assert_allclose(get_logprobs(actual), get_logprobs(expected), atol=1e-4)


def test_embedding_is_independent_of_batch(t5):
    np.testing.assert_allclose(t5.embed(TEXTS), [t5.embed(text) for text in TEXTS], atol=1e-5)


def test_prompt_can_join_running_batch(t5):
    stop = [letter for letter in t5.generate(TEXTS[0], **GREEDY).text if letter.isascii()][1]
    unbatched = [t5.generate(text, stop=stop, **GREEDY).tokens for text in TEXTS]
    assert len(set(map(len, unbatched))) > 1
    assert [reply.tokens for reply in t5.generate_many(TEXTS, stop=stop, **GREEDY)] == unbatched


def test_streams_interleave(t5):
    streams = [t5.stream(text, **GREEDY) for text in TEXTS[:2]]
    prefixes = [next(stream) + next(stream) for stream in streams]
    for text, prefix, stream in zip(TEXTS, prefixes, streams, strict=False):
        assert prefix + "".join(stream) == t5.generate(text, **GREEDY).text
        assert stream.reply.timings.prompt_tokens == len(t5.tokenize(text))


@pytest.mark.parametrize("static", [False, True])
def test_prompt_and_reply_each_get_full_context(t5, static):
    model = ovf.load(t5.path, context=40, static=static)
    reply = model.generate("x" * 39, ignore_eos=True)
    assert (len(reply.tokens), reply.finish_reason) == (40, "length")
    with pytest.raises(ovf.InputError, match="41 tokens"):
        model.generate("x" * 40)


def test_repeat_penalty_excludes_prompt(t5):
    prompt = list(range(1, CONTEXT_LENGTH))
    (first_token,) = t5.generate(prompt, temperature=0, max_tokens=1).tokens
    assert first_token in prompt
    assert t5.generate(prompt, temperature=0, max_tokens=1, repeat_penalty=100, repeat_last_n=-1).tokens == [
        first_token
    ]


def test_chat_joins_message_texts(t5):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hello"}]
    assert t5.chat(messages, **GREEDY).tokens == t5.generate("Be brief.\nhello", **GREEDY).tokens
    with pytest.raises(ovf.InputError, match="no tools"):
        t5.chat(messages, tools=[{"name": "clock"}])
    with pytest.raises(ovf.InputError, match="encoder-decoder"):
        t5.sequence()


def test_converted_models_match_embedding_and_first_token(t5):
    config = {"INFERENCE_PRECISION_HINT": "f32"}
    ids = np.array([t5.tokenize(TEXTS[2])])
    parts = {name: ov.Core().compile_model(part, "CPU", config) for name, part in ovf.convert(t5.path).items()}
    encoder_outputs = parts["encoder"]({"input_ids": ids, "attention_mask": np.ones_like(ids)})
    np.testing.assert_allclose(
        t5.embed(TEXTS[2], normalize=False), encoder_outputs["last_hidden_state"][0].mean(0), atol=1e-5
    )
    names = [port.any_name for port in parts["decoder"].inputs]
    inputs = {name: encoder_outputs[name] for name in names if name.startswith("cross.")}
    inputs |= {name: np.ones((1, 4, 1, 8), "f4") for name in names if name.startswith("self.")}
    inputs |= {"input_ids": np.array([[0]]), "position_ids": np.array([[0]]), "encoder_attention_mask": ids * 0 + 1}
    assert parts["decoder"](inputs)["logits"].argmax() == t5.generate(TEXTS[2], **GREEDY).tokens[0]


def test_too_many_relative_buckets_raises_format_error(tmp_path):
    with pytest.raises(ovf.FormatError, match="relative_buckets_count cannot be 512"):
        ovf.load(write_t5(tmp_path / "m.gguf", settings={"attention.relative_buckets_count": 512}))
