"""The server's limits and access checks, and the validation of its flags."""

import openai
import pytest
from click.testing import CliRunner

import ov_frontend as ovf
from ov_frontend.cli import dispatch_command
from ov_frontend.serve.app import create_listener
from tests.serve.servers import UNBOUNDED_REQUEST, run_server


def test_body_size_and_request_count_limits(models):
    with run_server(models, max_requests=1, max_body=200) as server:
        assert server.fetch_json("/v1/completions", "", {"Content-Length": "201"})[0] == 413
        chunked = b"c9\r\n" + b" " * 201 + b"\r\n"
        assert server.fetch_json("/v1/completions", chunked, {"Transfer-Encoding": "chunked"})[0] == 413
        first = server.send_request("/v1/completions", UNBOUNDED_REQUEST)
        server.wait_for_generation_count(1)
        with pytest.raises(openai.RateLimitError):
            server.client.embeddings.create(model="bert", input="a")
        first.close()
        server.wait_for_generation_count(0)
        assert server.client.embeddings.create(model="bert", input="a").data


def test_api_key_host_and_origin_checks(models):
    origin_header = {"Origin": "https://app.example"}
    auth_header = {"Authorization": "Bearer key"}
    with run_server(models, api_key="key", origins=[origin_header["Origin"]]) as server:
        assert server.create_client("key").models.list().data
        with pytest.raises(openai.AuthenticationError):
            server.client.models.list()
        assert server.fetch_json("/health")[0] == 200
        for headers in (origin_header, {"Host": "localhost:1"}, {"Host": "[::1]:1"}):
            assert server.fetch_json("/v1/models", headers=auth_header | headers)[0] == 200
        rejected_headers = (
            {"Origin": "https://other.example"},
            {"Sec-Fetch-Site": "cross-site"},
            {"Host": "localhost.example"},
        )
        assert [server.fetch_json("/v1/models", headers=auth_header | headers)[0] for headers in rejected_headers] == [
            403
        ] * 3
        preflight = server.send_request(
            "/v1/completions", None, origin_header | {"Access-Control-Request-Method": "POST"}, "OPTIONS"
        )
        assert preflight.getresponse().headers["Access-Control-Allow-Origin"] == origin_header["Origin"]


def test_cross_origin_requests_are_rejected_by_default(server):
    assert server.fetch_json("/v1/completions", UNBOUNDED_REQUEST, {"Origin": "null"})[0] == 403


def test_serve_command_validates_flags_before_loading():
    with create_listener("127.0.0.1", 0) as listener:
        invalid_flags = {
            "cannot listen": ["--port", str(listener.getsockname()[1])],
            "alias": ["a/b"],
            "empty": ["--api-key="],
        }
        for message, flags in invalid_flags.items():
            with pytest.raises(ovf.InputError, match=message):
                CliRunner().invoke(dispatch_command, ["serve", "a/b", *flags], catch_exceptions=False)
