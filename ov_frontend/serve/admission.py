"""The admission middleware: enforces the policy, and cancels a request when its client disconnects."""

import asyncio
import re
import secrets
from contextlib import ExitStack, suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ov_frontend.serve.errors import HTTPError
from ov_frontend.serve.policy import Policy, is_loopback

# The key, in a request's ASGI scope, of an ExitStack that closes when the request ends for any reason.
CLEANUP_SCOPE_KEY = "ov_frontend.cleanup"


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, policy: Policy) -> None:
        self._app = app
        self._policy = policy
        self._n_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        policy = self._policy
        try:
            self._check_host_and_origin(headers)
            if scope["path"] != "/health":
                self._check_api_key(headers)
            if scope["method"] != "POST":
                return await self._app(scope, receive, send)
            body = _BodyReader(
                receive, policy.max_upload if scope["path"].startswith("/v1/audio/") else policy.max_body
            )
            body.check_size(int(headers.get("content-length", 0)))
            if self._n_requests >= policy.max_requests:
                raise HTTPError(429, f"the limit of {policy.max_requests} concurrent requests is reached", "queue_full")
            await self._run_request(scope, body, send)
        except Exception as error:
            is_anthropic = scope["path"].startswith("/v1/messages")
            await HTTPError.from_exception(error).to_response(is_anthropic)(scope, receive, send)

    async def _run_request(self, scope: Scope, body: _BodyReader, send: Send) -> None:
        self._n_requests += 1
        try:
            with ExitStack() as cleanup, suppress(ClientDisconnect):
                handler_task = asyncio.ensure_future(
                    self._app({**scope, CLEANUP_SCOPE_KEY: cleanup}, body.receive, send)
                )
                disconnect_task = asyncio.ensure_future(body.wait_for_disconnect())
                cleanup.callback(handler_task.cancel)
                cleanup.callback(disconnect_task.cancel)
                await asyncio.wait([handler_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
                if handler_task.done():
                    handler_task.result()
        finally:
            self._n_requests -= 1

    def _check_host_and_origin(self, headers: Headers) -> None:
        host = headers.get("host", "")
        origins = self._policy.origins
        # DNS rebinding: a web page can resolve its host name to loopback, and so become same-origin.
        if is_loopback(self._policy.host) and not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
            raise HTTPError(403, "the Host header must be localhost or a loopback address", "bad_host")
        # The server serves no web pages, so every request from a page is cross-origin.
        is_from_browser = "origin" in headers or headers.get("sec-fetch-site", "none") != "none"
        if is_from_browser and "*" not in origins and headers.get("origin") not in origins:
            raise HTTPError(403, "cross-origin request rejected; allow its origin with --allow-origin", "bad_origin")

    def _check_api_key(self, headers: Headers) -> None:
        if (api_key := self._policy.api_key) is None:
            return
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        keys = [credentials] * (scheme.lower() == "bearer") + headers.getlist("x-api-key")  # Anthropic's header
        if not any(secrets.compare_digest(key.encode("latin-1"), api_key.encode()) for key in keys):
            raise HTTPError(401, "invalid API key; send it as `Authorization: Bearer KEY`", "invalid_api_key")


class _BodyReader:
    """Limits the size of a request body while it is received, because a chunked body has no Content-Length."""

    def __init__(self, receive: Receive, max_bytes: int) -> None:
        self._receive = receive
        self._max_bytes = max_bytes
        self._received_bytes = 0
        self._body_received = asyncio.Event()

    def check_size(self, n_bytes: int) -> None:
        if n_bytes > self._max_bytes:
            raise HTTPError(
                413, f"the request body exceeds the limit of {self._max_bytes:,} bytes", "request_too_large"
            )

    async def receive(self) -> Message:
        if self._body_received.is_set():
            await asyncio.Future()  # only a disconnect message can follow, and that cancels the caller
        message = await self._receive()
        self._received_bytes += len(message.get("body", b""))
        self.check_size(self._received_bytes)
        if not message.get("more_body"):
            self._body_received.set()
        return message

    async def wait_for_disconnect(self) -> None:
        await self._body_received.wait()
        await self._receive()
