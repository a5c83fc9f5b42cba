"""Runs the real server on a free loopback port."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager

import openai

from ov_frontend.serve.app import create_app, create_listener, create_server
from ov_frontend.serve.policy import Policy

UNBOUNDED_REQUEST = {"model": "llama", "prompt": "a", "ignore_eos": True}


class ServerHandle:
    def __init__(self, port):
        self.port = port
        self.client = self.create_client("unused")

    def create_client(self, api_key):
        no_proxy_client = openai.DefaultHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=url, api_key=api_key, max_retries=0, timeout=120, http_client=no_proxy_client)

    def send_request(self, path, body=None, headers=None, method=None):
        """Send a request, and return the connection without reading its response."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def fetch_json(self, *request, **options):
        with closing(self.send_request(*request, **options)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def wait_for_generation_count(self, expected_count):
        for _ in range(3000):
            if self.fetch_json("/health")[1]["generations"] == expected_count:
                return
            time.sleep(0.01)
        raise AssertionError(f"timed out waiting for /health to report {expected_count} generations")


@contextmanager
def run_server(models, **policy):
    server = create_server(create_app(models, Policy(**policy)))
    with create_listener("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        handle = ServerHandle(listener.getsockname()[1])
        thread.start()
        try:
            yield handle
        finally:
            server.should_exit = True
            thread.join()
