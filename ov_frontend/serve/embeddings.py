"""`/v1/embeddings` and `/v1/rerank`."""

import base64

import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from ov_frontend.api import EmbeddingModel, TextModel
from ov_frontend.serve.bodies import MAX_TEXTS, EmbeddingBody, RerankBody, to_batch
from ov_frontend.serve.errors import HTTPError, create_json_response
from ov_frontend.serve.served_model import find_served_model


async def handle_embeddings(request: Request) -> Response:
    body = EmbeddingBody.model_validate_json(await request.body())
    served_model = find_served_model(request, body.model, EmbeddingModel, TextModel)
    texts = to_batch(body.input)
    if len(texts) > MAX_TEXTS:
        raise HTTPError(400, f"input has {len(texts)} texts; the maximum is {MAX_TEXTS}", param="input")

    def compute_embeddings() -> Response:
        model = served_model.model
        token_ids = [model.tokenize(text, parse_special=True) if isinstance(text, str) else text for text in texts]
        vectors = model.embed(token_ids, truncate=body.truncate)
        if body.dimensions:
            if body.dimensions > vectors.shape[1]:
                message = f"dimensions is {body.dimensions}, but the model has {vectors.shape[1]}"
                raise HTTPError(400, message, param="dimensions")
            vectors = vectors[:, : body.dimensions]
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(np.finfo("f4").tiny)
        is_base64 = body.encoding_format == "base64"
        rows = [
            base64.b64encode(row.astype("<f4").tobytes()).decode() if is_base64 else row.tolist() for row in vectors
        ]
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        usage = _compute_usage([len(text) for text in token_ids], model.context)
        return create_json_response({"object": "list", "model": served_model.name, "data": data, "usage": usage})

    return await served_model.run_in_executor(compute_embeddings)


async def handle_rerank(request: Request) -> Response:
    body = RerankBody.model_validate_json(await request.body())
    served_model = find_served_model(request, body.model, EmbeddingModel, TextModel)
    documents = [document if isinstance(document, str) else document.text for document in body.documents]

    def rank_documents() -> Response:
        model = served_model.model
        scores = model.rerank(body.query, documents, truncate=body.truncate)
        if scores.ndim > 1:
            message = f"{served_model.name} has {scores.shape[1]} labels; reranking requires exactly 1"
            raise HTTPError(400, message, param="model")
        results = [
            {"index": index, "relevance_score": float(scores[index])}
            | ({"document": {"text": documents[index]}} if body.return_documents else {})
            for index in np.argsort(-scores, kind="stable")[: body.top_n].tolist()
        ]
        usage = _compute_usage(
            [len(model.tokenizer.tokenize_pair(body.query, text)[0]) for text in documents], model.context
        )
        return create_json_response({"object": "list", "model": served_model.name, "results": results, "usage": usage})

    return await served_model.run_in_executor(rank_documents)


def _compute_usage(lengths: list[int], context_length: int) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(min(length, context_length) for length in lengths))
