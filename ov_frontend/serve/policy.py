"""The server's access rules and limits. The CLI imports it for its defaults, so it uses only the standard library."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass

MEBIBYTE = 1 << 20


@dataclass(frozen=True)
class Policy:
    host: str = "127.0.0.1"  # the address that the server listens on
    api_key: str | None = None
    origins: Sequence[str] = ()  # the origins that may send cross-origin requests
    max_requests: int = 64  # running and queued requests together
    max_body: int = 4 * MEBIBYTE  # in bytes
    max_upload: int = 100 * MEBIBYTE  # in bytes; replaces `max_body` for audio requests


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
