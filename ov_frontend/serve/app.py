"""The server's routes, listening socket and Uvicorn configuration."""

import socket
from collections.abc import AsyncGenerator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import python_multipart  # noqa: F401 (Starlette would report it missing only at the first upload)
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from op_table.errors import InputError
from ov_frontend.serve.admission import AdmissionMiddleware
from ov_frontend.serve.anthropic_messages import handle_count_tokens, handle_messages
from ov_frontend.serve.completions import handle_chat_completions, handle_completions
from ov_frontend.serve.embeddings import handle_embeddings, handle_rerank
from ov_frontend.serve.errors import HTTPError, create_json_response
from ov_frontend.serve.llama_endpoints import handle_detokenize, handle_metrics, handle_props, handle_tokenize
from ov_frontend.serve.policy import Policy
from ov_frontend.serve.responses import handle_responses
from ov_frontend.serve.served_model import ServedModel, find_served_model
from ov_frontend.serve.transcriptions import handle_transcriptions

_SHUTDOWN_TIMEOUT_SECONDS = 5  # how long running requests may continue after a shutdown signal


def create_app(models: Mapping[str, Any], policy: Policy) -> Starlette:
    """Return an ASGI application that serves `models`, whose keys are the model names that requests use."""
    served_models = {name: ServedModel(name, model) for name, model in models.items()}

    @asynccontextmanager
    async def close_models_on_shutdown(_: Starlette) -> AsyncGenerator[None]:
        yield
        for served_model in served_models.values():
            served_model.close()

    post_endpoints = {
        "chat/completions": handle_chat_completions,
        "completions": handle_completions,
        "responses": handle_responses,
        "messages": handle_messages,
        "messages/count_tokens": handle_count_tokens,
        "embeddings": handle_embeddings,
        "rerank": handle_rerank,
        "audio/transcriptions": handle_transcriptions,
    }
    routes = [Route(f"/v1/{path}", endpoint, methods=["POST"]) for path, endpoint in post_endpoints.items()]
    routes += [
        Route("/health", _handle_health),
        Route("/tokenize", handle_tokenize, methods=["POST"]),
        Route("/detokenize", handle_detokenize, methods=["POST"]),
        Route("/props", handle_props),
        Route("/metrics", handle_metrics),
        Route("/v1/models", _handle_list_models),
        Route("/v1/models/{name:path}", _handle_get_model),
    ]
    cors = Middleware(CORSMiddleware, allow_origins=policy.origins, allow_methods=["*"], allow_headers=["*"])
    middleware = [*([cors] if policy.origins else []), Middleware(AdmissionMiddleware, policy=policy)]
    app = Starlette(
        routes=routes,
        middleware=middleware,
        lifespan=close_models_on_shutdown,
        exception_handlers={HTTPException: _handle_http_exception},
    )
    app.state.models = served_models
    return app


def create_listener(host: str, port: int) -> socket.socket:
    """Return a listening socket. It is separate from the server so that a port in use fails before models load."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror or error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # send each token without buffering
    return listener


def create_server(app: Starlette) -> uvicorn.Server:
    """Return a Uvicorn server for `app`. Start it with `run([listener])`."""
    config = uvicorn.Config(app, ws="none", log_level="warning", timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS)
    return uvicorn.Server(config)


async def _handle_health(request: Request) -> Response:
    n_generations = sum(served_model.n_generations for served_model in request.app.state.models.values())
    return create_json_response({"status": "ok", "generations": n_generations})


async def _handle_list_models(request: Request) -> Response:
    return create_json_response(
        {
            "object": "list",
            "data": [_describe_model(served_model) for served_model in request.app.state.models.values()],
        }
    )


async def _handle_get_model(request: Request) -> Response:
    return create_json_response(_describe_model(find_served_model(request, request.path_params["name"])))


def _describe_model(served_model: ServedModel) -> dict[str, Any]:
    return {"id": served_model.name, "object": "model", "created": served_model.created, "owned_by": "ov-frontend"}


async def _handle_http_exception(_: Request, error: Exception) -> Response:
    return HTTPError.from_exception(error).to_response()
