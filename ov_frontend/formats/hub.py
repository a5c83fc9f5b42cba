"""Fetches models from the Hugging Face Hub into huggingface_hub's cache, which other programs share."""

__lazy_modules__ = ["huggingface_hub", "huggingface_hub.utils.logging"]

import errno
import json
import logging
import os
import threading
import time
import warnings
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.logging import get_logger

from op_table.errors import InputError
from ov_frontend.formats.cache_directory import compute_digest, get_cache_directory
from ov_frontend.formats.checkpoint.files import ModelFiles
from ov_frontend.progress import create_progress_bar

log = logging.getLogger(__name__)

_LISTING_TTL_SECONDS = 24 * 3600
_TIMEOUT_SECONDS = 10
_MAX_TIMEOUT_SECONDS = 24 * 3600  # the HTTP client raises OverflowError on a timeout above 24 days
_client_settings_lock = threading.Lock()


class _NotDownloadedError(Exception):
    """A file is not in the local Hub cache, and downloading it is not allowed."""


@dataclass(frozen=True)
class _RepositoryListing:
    """A repository's file names at one commit. The field names are the keys of the cached JSON file."""

    repository: str
    revision: str
    names: list[str]

    def to_model_files(self, fetch_file: Callable[[Self, str], Path]) -> ModelFiles:
        identity = (self.repository, self.revision)
        return ModelFiles(self.repository, frozenset(self.names), identity, partial(fetch_file, self))


def fetch_model(repository: str, quant: str | None, select_model: Callable[[ModelFiles], Path]) -> Path:
    """Return the model that `select_model` selects from the files of `repository`.

    The listing is cached on success, so the Hub is queried at most once a day, and is then allowed to be unreachable.
    """
    directory = get_cache_directory() / "hub" / compute_digest(os.environ.get("HF_ENDPOINT"), repository.lower())
    listing_path = directory / f"{compute_digest(quant)}.json"
    if _is_fresh(listing_path) and (path := _select_cached_model(listing_path, select_model)):
        return path
    try:
        listing = _fetch_listing(repository)
    except InputError as error:
        # A listing cached for another quant may also work: `org/repo` and `org/repo:Q8_0` can be the same file.
        for candidate in dict.fromkeys([listing_path, *directory.glob("*.json")]):
            if path := _select_cached_model(candidate, select_model):
                log.info("using the cached copy of %s: %s", repository, error)
                with suppress(OSError):  # refresh the listing, so that an unreachable Hub costs one timeout a day
                    listing_path.write_bytes(candidate.read_bytes())
                return path
        raise
    path = select_model(listing.to_model_files(_download_file))
    with suppress(OSError):  # a missing or partially written listing is fetched again
        directory.mkdir(parents=True, exist_ok=True)
        listing_path.write_text(json.dumps(asdict(listing)), encoding="utf-8")
    return path


def _is_fresh(listing_path: Path) -> bool:
    try:
        return time.time() - listing_path.stat().st_mtime < _LISTING_TTL_SECONDS
    except OSError:
        return False


def _select_cached_model(listing_path: Path, select_model: Callable[[ModelFiles], Path]) -> Path | None:
    try:
        listing = _RepositoryListing(**json.loads(listing_path.read_bytes()))
    except OSError, ValueError, TypeError:
        return None
    try:
        return select_model(listing.to_model_files(_find_downloaded_file))
    except _NotDownloadedError:
        return None


def _fetch_listing(repository: str) -> _RepositoryListing:
    with _configure_client(), _translate_hub_errors(repository):
        info = huggingface_hub.HfApi().model_info(repository, timeout=_TIMEOUT_SECONDS)
    # Repository names are case-insensitive, and `info.id` is the canonical one.
    return _RepositoryListing(info.id, str(info.sha), [file.rfilename for file in info.siblings or []])


def _find_downloaded_file(listing: _RepositoryListing, name: str) -> Path:
    path = huggingface_hub.try_to_load_from_cache(listing.repository, name, revision=listing.revision)
    if not isinstance(path, str):
        raise _NotDownloadedError
    return Path(path)


def _download_file(listing: _RepositoryListing, name: str) -> Path:
    def create_download_bar(desc: str, total: int | None = None, initial: int = 0, **_: object) -> object:
        return create_progress_bar(desc, total, initial=initial, unit="B", unit_scale=True)

    with _configure_client(), _translate_hub_errors(listing.repository):
        path = huggingface_hub.hf_hub_download(
            listing.repository, name, revision=listing.revision, tqdm_class=cast(Any, create_download_bar)
        )
    return Path(path)


@contextmanager
def _configure_client() -> Generator[None]:
    """Disable huggingface_hub's telemetry and warnings, and cap its timeouts. These globals are restored on exit."""
    with _client_settings_lock, warnings.catch_warnings(), ExitStack() as restore:
        timeouts = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
        overrides = {name: min(getattr(constants, name), _MAX_TIMEOUT_SECONDS) for name in timeouts}
        for name, value in (overrides | {"HF_HUB_DISABLE_TELEMETRY": True}).items():
            restore.callback(setattr, constants, name, getattr(constants, name))
            setattr(constants, name, value)
        warnings.filterwarnings("ignore", module="huggingface_hub")
        client_log = get_logger()
        if client_log.level == logging.WARNING:  # any other level was set by the user
            restore.callback(client_log.setLevel, logging.WARNING)
            client_log.setLevel(logging.ERROR)
        yield


@contextmanager
def _translate_hub_errors(repository: str) -> Generator[None]:
    """Convert any exception in the block to a single-line `InputError` that names `repository`."""
    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repository} is gated: request access at {constants.ENDPOINT}/{repository}, then run `hf auth login`"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{repository} is neither a file nor a repository on the Hugging Face Hub; "
            "if it is private, run `hf auth login`"
        ) from error
    except Exception as error:  # the HTTP library and the Xet client raise types that vary by version
        cause: BaseException = error
        if isinstance(error, errors.LocalEntryNotFoundError):  # a wrapper, whose message hides the cause
            cause = error.__cause__ or error
        if isinstance(cause, errors.HfHubHTTPError):
            reason = f"the Hub returned HTTP {cause.response.status_code} {cause.response.reason_phrase}"
        elif isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
            reason = f"{cause.strerror} in {constants.HF_HUB_CACHE}; set HF_HUB_CACHE to use another directory"
        else:
            reason = " ".join(str(cause).split()) or type(cause).__name__
        raise InputError(f"cannot download {repository} from {constants.ENDPOINT}: {reason}") from error
