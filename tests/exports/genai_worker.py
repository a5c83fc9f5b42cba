"""Runs in OpenVINO GenAI's environment. Reads one JSON request per line, and prints one JSON response."""

import json
import sys

sys.modules["openvino_telemetry"] = None  # disable telemetry, as ov_frontend does

import numpy as np  # noqa: E402
import openvino  # noqa: E402
import openvino_genai as genai  # noqa: E402

F32_CONFIG = {"INFERENCE_PRECISION_HINT": "f32"}


def tokenize_texts(directory, texts):
    tokenizer = genai.Tokenizer(directory)

    def encode_batch(batch, **options):
        encoded = tokenizer.encode(batch, **options)
        return [
            ids[mask > 0].tolist()
            for ids, mask in zip(encoded.input_ids.data, encoded.attention_mask.data, strict=True)
        ]

    ids = encode_batch(texts)
    return {
        "ids": ids,
        "ids_without_special_tokens": [encode_batch([text], add_special_tokens=False)[0] for text in texts],
        "texts": [tokenizer.decode(row, skip_special_tokens=False) for row in ids],
    }


def generate_tokens(directory, prompts, backend, max_tokens):
    """Generate from `prompts` as one left-padded batch."""
    pipeline = genai.LLMPipeline(directory, "CPU", **F32_CONFIG, **({"ATTENTION_BACKEND": backend} if backend else {}))
    padded = np.array([[-1] * (max(map(len, prompts)) - len(ids)) + ids for ids in prompts], "i8")
    inputs = genai.TokenizedInputs(openvino.Tensor(padded.clip(0)), openvino.Tensor((padded >= 0).astype("i8")))
    return pipeline.generate(inputs, max_new_tokens=max_tokens, do_sample=False).tokens


def generate_reply(directory, text, max_tokens):
    pipeline = genai.LLMPipeline(directory, "CPU", ATTENTION_BACKEND="PA", **F32_CONFIG)
    return str(pipeline.generate(text, max_new_tokens=max_tokens, do_sample=False))


def embed_texts(directory, texts):
    return genai.TextEmbeddingPipeline(directory, "CPU", **F32_CONFIG).embed_documents(texts)


def transcribe_samples(directory, samples, requests):
    pipeline = genai.WhisperPipeline(directory, "CPU")
    return [pipeline.generate(np.load(samples).tolist(), **options).texts[0] for options in requests]


for line in sys.stdin:
    name, arguments = json.loads(line)
    try:
        response = {"result": globals()[name](*arguments)}
    except Exception as error:
        response = {"error": str(error)}
    print("\nresponse", json.dumps(response), flush=True)
