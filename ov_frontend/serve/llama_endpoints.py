"""llama-server's `/tokenize`, `/detokenize`, `/props` and `/metrics`."""

import asyncio
from dataclasses import asdict
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from ov_frontend.api import EmbeddingModel, TextModel
from ov_frontend.runtime.generation.settings import GenerationSettings
from ov_frontend.serve.bodies import DetokenizeBody, TokenizeBody
from ov_frontend.serve.errors import create_json_response
from ov_frontend.serve.metrics import METRICS
from ov_frontend.serve.served_model import ServedModel, find_served_model
from ov_frontend.text.chat.template import ChatTemplate
from ov_frontend.text.tokenizer import Tokenizer

_LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


async def handle_tokenize(request: Request) -> Response:
    body = TokenizeBody.model_validate_json(await request.body())
    tokenizer: Tokenizer = _find_text_model(request, body.model).model.tokenizer

    def create_response() -> Response:
        tokens: list[Any] = tokenizer.tokenize(body.content, body.add_special, body.parse_special)
        if body.with_pieces:
            tokens = [{"id": token, "piece": _format_piece(tokenizer.token_to_piece(token))} for token in tokens]
        return create_json_response({"tokens": tokens})

    return await asyncio.to_thread(create_response)


async def handle_detokenize(request: Request) -> Response:
    body = DetokenizeBody.model_validate_json(await request.body())
    tokenizer: Tokenizer = _find_text_model(request, body.model).model.tokenizer
    # Unlike `detokenize`, llama-server removes no spaces, so the texts of consecutive slices concatenate.
    content = await asyncio.to_thread(lambda: b"".join(map(tokenizer.token_to_piece, body.tokens)))
    return create_json_response({"content": content.decode(errors="replace")})


async def handle_props(request: Request) -> Response:
    served_model = _find_text_model(request, request.query_params.get("model"))
    tokenizer: Tokenizer = served_model.model.tokenizer
    file = tokenizer.vocabulary.file
    settings = asdict(GenerationSettings.from_file(file)) | {"n_predict": -1, "max_tokens": -1, "seed": -1}
    boundary_tokens = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
    return create_json_response(
        {
            "default_generation_settings": {"n_ctx": served_model.model.context, "params": settings},
            "model_alias": served_model.name,
            "model_path": served_model.model.path.name,
            "chat_template": ChatTemplate(file, tokenizer).select_source(),
            "modalities": {"vision": False, "audio": False},
        }
        | {name: "" if token is None else tokenizer.detokenize([token]) for name, token in boundary_tokens.items()}
    )


async def handle_metrics(request: Request) -> Response:
    values_by_model = {
        name.translate(_LABEL_ESCAPES): served_model.metrics.compute_values()
        for name, served_model in request.app.state.models.items()
        if isinstance(served_model.model, TextModel)
    }
    lines = []
    for name, (metric_type, description) in METRICS.items():
        lines += [f"# HELP llamacpp:{name} {description}", f"# TYPE llamacpp:{name} {metric_type}"]
        for model_name, values in values_by_model.items():
            label = f'{{model="{model_name}"}}' if len(values_by_model) > 1 else ""
            lines.append(f"llamacpp:{name}{label} {values[name]}")
    return Response("\n".join(lines) + "\n", media_type="text/plain; version=0.0.4")


def _find_text_model(request: Request, name: str | None) -> ServedModel:
    """Prefer a language model, unless `name` selects an embedding model or there is no other."""
    models = {name: served_model.model for name, served_model in request.app.state.models.items()}
    has_language_model = any(isinstance(model, TextModel) for model in models.values())
    is_embedding = isinstance(models.get(name), EmbeddingModel) or not has_language_model
    return find_served_model(request, name, EmbeddingModel if is_embedding else TextModel)


def _format_piece(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
