"""Tests the real huggingface_hub client against an in-process fake Hub."""

import errno
import hashlib
import json
import logging
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

from op_table.errors import InputError, UnsupportedError
from ov_frontend import progress
from ov_frontend.formats import hub as hub_module
from ov_frontend.formats.cache_directory import get_cache_directory
from ov_frontend.formats.gguf_file import read_gguf
from ov_frontend.formats.sources import resolve
from ov_frontend.formats.whisper_bin import read_whisper_bin
from tests.formats.checkpoints import edit_json, write_checkpoint
from tests.formats.whisper_checkpoints import write_whisper_checkpoint


class FakeHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        parts = unquote(urlsplit(self.path).path).strip("/").split("/")
        hub.requests.append((self.path, self.headers["User-Agent"]))
        if hub.is_down:
            return self.connection.close()
        is_listing = parts[0] == "api"
        requested_name = "/".join(parts[2:4] if is_listing else parts[:2])
        name = {name.lower(): name for name in hub.repositories}.get(requested_name.lower())
        if not name:
            return self.send_reply(404, headers={"X-Error-Code": "RepoNotFound"})
        files = hub.repositories[name]
        revision = hashlib.sha1(repr(files).encode()).hexdigest()
        if is_listing:
            listing = {"id": name, "sha": revision, "siblings": [{"rfilename": file} for file in files]}
            return self.send_reply(200, json.dumps(listing).encode())
        if hub.error_code:
            return self.send_reply(403, headers={"X-Error-Code": hub.error_code})
        content = files["/".join(parts[4:])]
        return self.send_reply(200, content, {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": revision})

    do_HEAD = do_GET

    def send_reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), "X-HF-Warning": "login; Log in", **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), FakeHubHandler)
        self.repositories = {}
        self.requests = []
        self.is_down = False
        self.error_code = None

    def publish_names(self, repository, *names):
        self.repositories[repository] = {name: f"{repository} {name}".encode() for name in names}

    def publish_directory(self, repository, directory):
        self.repositories[repository] = {path.name: path.read_bytes() for path in directory.iterdir()}

    def get_downloaded_names(self):
        return {path.rpartition("/")[2] for path, _ in self.requests if "/resolve/" in path}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with FakeHub() as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "downloads"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_SYMLINKS": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,
            "HF_HUB_DOWNLOAD_TIMEOUT": constants.DEFAULT_DOWNLOAD_TIMEOUT,
            "HF_HUB_USER_AGENT_ORIGIN": None,
            "HF_DEBUG": False,
        }
        for name in [name for name in os.environ if name.startswith("HF_")]:
            monkeypatch.delenv(name)
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
    huggingface_hub.close_session()


def expire_listings():
    for listing in get_cache_directory().glob("hub/*/*.json"):
        os.utime(listing, (1e9, 1e9))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a-F16.gguf", "a-Q8_0.gguf", "b-q4_k_m.gguf", "mmproj-Q4_K_M.gguf"], "b-q4_k_m.gguf"),
        (["a-F16.gguf", "a-Q4_K_S.gguf", "a-Q8_0.gguf"], "a-Q8_0.gguf"),
        (["A-F16.GGUF", "A-Q8_0.GGUF", "MMPROJ-Q4_K_M.GGUF"], "A-Q8_0.GGUF"),
        (["README.md", "imatrix.gguf", "mmproj.gguf", "z.gguf"], "z.gguf"),
    ],
)
def test_default_quant_is_q4_k_m_then_q8_0_then_first(hub, names, expected):
    hub.publish_names("org/repo", *names)
    assert resolve("org/repo").read_text() == f"org/repo {expected}"
    assert hub.get_downloaded_names() == {expected}


def test_shards_download_from_subdirectory_case_insensitively(hub):
    shards = [f"m-0000{number}-of-00002.gguf" for number in (1, 2)]
    hub.publish_names("Org/Repo", "m-Q4_K_M.gguf", *(f"Q6_K/{shard}" for shard in shards))
    path = resolve("org/REPO:q6_k")
    assert (path.name, sorted(file.name for file in path.parent.iterdir())) == (shards[0], shards)
    assert resolve("Org/Repo:Q6_K") == path


def test_missing_shard_is_reported_before_download(hub):
    hub.publish_names("org/repo", "m-00001-of-00002.gguf")
    with pytest.raises(InputError, match="lacks m-00002-of-00002"):
        resolve("org/repo")
    assert not hub.get_downloaded_names()


def test_missing_quant_error_lists_available_quants(hub):
    hub.publish_names("org/repo", "m-Q4_K_M.gguf", "m-BF16.gguf", "mmproj-F16.gguf")
    for quant in ("Q4_K", "F16"):
        with pytest.raises(InputError, match=f"has no {quant}; choose from BF16, Q4_K_M$"):
            resolve(f"org/repo:{quant}")


@pytest.mark.parametrize("source_type", ["gguf", "checkpoint"])
def test_cached_model_needs_no_network(hub, tmp_path, source_type):
    if source_type == "gguf":
        hub.publish_names("org/repo", "m-Q8_0.gguf")
    else:
        write_checkpoint(tmp_path / "source", shards=2)
        hub.publish_directory("org/repo", tmp_path / "source")
    path = resolve("org/repo")
    hub.requests.clear()
    hub.is_down = True
    assert (resolve("org/repo"), hub.requests) == (path, [])
    expire_listings()
    assert [resolve(name) for name in ("org/repo", "org/repo")] == [path, path]
    assert len(hub.requests) == 1
    assert resolve("org/repo:q8_0") == path


def test_cached_import_survives_deleted_download(hub, tmp_path):
    write_checkpoint(tmp_path / "source")
    hub.publish_directory("org/repo", tmp_path / "source")
    path = resolve("org/repo")
    shutil.rmtree(tmp_path / "downloads")
    hub.is_down = True
    assert resolve("org/repo") == path


def test_deleted_download_or_corrupt_listing_is_refetched(hub, tmp_path):
    hub.publish_names("org/repo", "m.gguf")
    resolve("org/repo")
    shutil.rmtree(tmp_path / "downloads")
    assert resolve("org/repo").read_text() == "org/repo m.gguf"
    (listing,) = get_cache_directory().glob("hub/*/*.json")
    listing.write_text('{"repos')
    assert resolve("org/repo").read_text() == "org/repo m.gguf"


def test_repositories_and_revisions_have_separate_cache_entries(hub, tmp_path):
    def publish_checkpoint(repository, n_ctx):
        write_checkpoint(tmp_path / "source", max_position_embeddings=n_ctx)
        hub.publish_directory(repository, tmp_path / "source")

    def read_context_lengths():
        return [read_gguf(resolve(f"{org}/repo")).metadata["llama.context_length"] for org in ("one", "two")]

    publish_checkpoint("one/repo", 100)
    publish_checkpoint("two/repo", 200)
    assert read_context_lengths() == [100, 200]
    publish_checkpoint("one/repo", 300)
    expire_listings()
    assert read_context_lengths() == [300, 200]


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"architectures": ["FalconForCausalLM"]}, "FalconForCausalLM"),
        ("config.json", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "Lowercase"),
    ],
)
def test_unsupported_checkpoint_is_rejected_before_weights_download(hub, tmp_path, file, change, message):
    write_checkpoint(tmp_path / "source")
    edit_json(tmp_path / "source" / file, **change)
    hub.publish_directory("org/repo", tmp_path / "source")
    with pytest.raises(UnsupportedError, match=message):
        resolve("org/repo")
    assert file in hub.get_downloaded_names()
    assert "model.safetensors" not in hub.get_downloaded_names()


@pytest.mark.parametrize(
    ("source", "state", "message"),
    [
        ("org/absent", {}, "org/absent is neither a file nor a repository"),
        ("org/not--allowed", {}, "is neither a file nor a repository"),
        ("org/repo", {"error_code": "GatedRepo"}, "org/repo is gated"),
        ("org/repo", {"error_code": "Other"}, "the Hub returned HTTP 403 Forbidden"),
        ("org/repo", {"is_down": True}, "cannot download org/repo from http://127.0.0.1"),
    ],
)
def test_hub_errors_are_single_line(hub, source, state, message):
    hub.publish_names("org/repo", "m.gguf")
    vars(hub).update(state)
    with pytest.raises(InputError, match=message) as error_info:
        resolve(source)
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize("setting", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_excessive_timeout_is_capped(hub, monkeypatch, setting):
    monkeypatch.setattr(constants, setting, 1_500_000_000)
    hub.publish_names("org/model", "model.gguf")
    assert resolve("org/model").read_bytes() == b"org/model model.gguf"
    assert getattr(constants, setting) == 1_500_000_000


def test_offline_mode_sends_no_request(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        resolve("org/repo")
    assert not hub.requests


def test_full_disk_error_names_directory(hub, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    hub.publish_names("org/repo", "m.gguf")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_disk_full)
    with pytest.raises(InputError, match=r"No space left on device in .*downloads"):
        resolve("org/repo")


def test_download_is_silent_and_sends_no_telemetry(hub, monkeypatch, capfd, caplog, recwarn):
    monkeypatch.setattr("huggingface_hub.utils._headers.is_torch_available", lambda: True)  # telemetry reports this
    monkeypatch.setattr("huggingface_hub.utils._http._WARNED_TOPICS", set(), raising=False)
    client_log = logging.getLogger("huggingface_hub")
    monkeypatch.setattr(client_log, "propagate", True)
    hub.publish_names("org/repo", "m.gguf")
    resolve("org/repo")
    assert all("org/repo" in path and "torch" not in agent for path, agent in hub.requests)
    assert (capfd.readouterr(), caplog.text, list(recwarn)) == (("", ""), "", [])
    assert (constants.HF_HUB_DISABLE_TELEMETRY, client_log.level) == (False, logging.WARNING)


def test_download_shows_progress(hub, monkeypatch, capsys):
    def create_immediate_bar(*arguments, **options):
        return progress.create_progress_bar(*arguments, **options, delay=0, disable=False)

    monkeypatch.setattr(hub_module, "create_progress_bar", create_immediate_bar)
    hub.publish_names("org/repo", "m.gguf")
    resolve("org/repo")
    assert "m.gguf:   0%" in capsys.readouterr().err


def test_name_suffix_selects_whisper_cpp_file(hub):
    hub.publish_names("org/repo", "ggml-base.bin", "ggml-base.en-q5_1.bin", "ggml-base-encoder.mlmodelc.zip")
    assert resolve("org/repo:base.en-Q5_1").read_text() == "org/repo ggml-base.en-q5_1.bin"
    for source in ("org/repo", "org/repo:small"):
        with pytest.raises(InputError, match=r"choose from base, base\.en-q5_1$"):
            resolve(source)
    assert hub.get_downloaded_names() == {"ggml-base.en-q5_1.bin"}


def test_cached_whisper_import_needs_no_network(hub, tmp_path):
    write_whisper_checkpoint(tmp_path / "checkpoint")
    hub.publish_directory("org/whisper", tmp_path / "checkpoint")
    path = resolve("org/whisper")
    mtime_ns = path.stat().st_mtime_ns
    hub.is_down = True
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert resolve("org/whisper:F16").stat().st_mtime_ns == mtime_ns
    assert read_whisper_bin(path).get_metadata("general.architecture", str) == "whisper"
