"""HTTP errors, in OpenAI's error format."""

import json
import logging
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from op_table.errors import DeviceError, Error

log = logging.getLogger(__name__)

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class HTTPError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        error_type = _ERROR_TYPES.get(status, "invalid_request_error")
        self.status = status
        self.body = {"error": {"message": message, "type": error_type, "param": param, "code": code}}

    @classmethod
    def from_exception(cls, error: Exception) -> HTTPError:
        if isinstance(error, HTTPError):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail)
        if isinstance(error, ValidationError):
            first_error = error.errors()[0]
            param = str(first_error["loc"][0]) if first_error["loc"] else None
            return cls(
                400, f"{'.'.join(map(str, first_error['loc'])) or 'request body'}: {first_error['msg']}", param=param
            )
        if isinstance(error, Error):
            return cls(500 if isinstance(error, DeviceError) else 400, str(error))
        log.error("unhandled exception in a request", exc_info=error)
        return cls(500, f"the server failed with {type(error).__name__}; see the server log for details")

    def to_response(self, is_anthropic: bool = False) -> Response:
        body = {"type": "error", **self.body} if is_anthropic else self.body
        return create_json_response(body, self.status, _ERROR_HEADERS.get(self.status))


def create_json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Return `body` as JSON. Non-ASCII characters are escaped, so that any string can be encoded."""
    return Response(json.dumps(body), status, headers, "application/json")
