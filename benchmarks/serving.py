"""Compares the server under 8 streaming clients with `generate_many`, and validates replies under a JSON schema.

Some clients disconnect in the middle of a reply.
"""

import argparse
import http.client
import json
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import jsonschema
import psutil
from common import describe_cpu, print_row

import ov_frontend as ovf

N_CLIENTS = 8
DISCONNECT_INTERVAL = 8
TOPICS = "rivers bread chess winter music trains bees glass maps salt owls tea clocks wool sleep stars".split()  # noqa: SIM905
INSTRUCTIONS = "Describe", "Explain", "Praise", "Define", "Discuss", "Imagine", "Compare two", "List facts on"
CHATS = [[{"role": "user", "content": f"{instruction} {topic}."}] for instruction in INSTRUCTIONS for topic in TOPICS]
GREEDY = {"temperature": 0, "ignore_eos": True}
FIELDS = {
    "name": {"type": "string"},
    "year": {"type": "integer", "minimum": 1000, "maximum": 2100},
    "tags": {"type": "array", "items": {"enum": ["old", "new", "rare"]}, "maxItems": 3},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": [*FIELDS], "additionalProperties": False}


def send_request(port: int, path: str, body: dict | None = None) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST" if body else "GET", path, body and json.dumps(body))
    return connection


def request_json(port: int, path: str, body: dict | None = None) -> dict:
    with closing(send_request(port, path, body)) as connection:
        return json.load(connection.getresponse())


def stream_reply(port: int, index: int, n_new: int) -> tuple[str, int | None]:
    """Return the streamed text and its token count, which is None if the client disconnects early."""
    body = GREEDY | {"messages": CHATS[index], "max_tokens": n_new}
    pieces = []
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with closing(send_request(port, "/v1/chat/completions", body)) as connection:
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                if usage := (chunk := json.loads(line[6:])).get("usage"):
                    return "".join(pieces), usage["completion_tokens"]
                pieces.append(chunk["choices"][0]["delta"]["content"])
                if index % DISCONNECT_INTERVAL == 0 and "".join(pieces).count(" ") >= n_new // 3:
                    return "".join(pieces), None
    raise RuntimeError(f"stream {index} ended without a usage chunk")


def measure_throughput(model: ovf.TextModel, port: int, server: psutil.Process, n_new: int) -> tuple[object, ...]:
    start = time.perf_counter()
    expected_replies = model.generate_many(CHATS, max_tokens=n_new, **GREEDY)
    library_speed = len(CHATS) * n_new / (time.perf_counter() - start)
    health_latencies = []
    rss_samples = []
    stop_event = threading.Event()

    def poll_health() -> None:
        while not stop_event.wait(0.25):
            request_start = time.perf_counter()
            assert request_json(port, "/health")["status"] == "ok"
            health_latencies.append(time.perf_counter() - request_start)
            rss_samples.append(server.memory_info().rss >> 20)

    with ThreadPoolExecutor(1) as health_executor, ThreadPoolExecutor(N_CLIENTS) as client_executor:
        health_future = health_executor.submit(poll_health)
        start = time.perf_counter()
        try:
            responses = list(client_executor.map(lambda index: stream_reply(port, index, n_new), range(len(CHATS))))
        finally:
            stop_event.set()
        seconds = time.perf_counter() - start
        health_future.result()
    server_speed = sum(count or len(model.tokenize(text, add_special=False)) for text, count in responses) / seconds
    text_matches = [
        text == reply.text for (text, count), reply in zip(responses, expected_replies, strict=True) if count
    ]
    speeds = f"{library_speed:.0f}", f"{server_speed:.0f}", f"{server_speed / library_speed:.2f}"
    memory = ", ".join(str(rss_samples[(len(rss_samples) - 1) * quarter // 4]) for quarter in range(1, 5))
    return *speeds, f"{sum(text_matches)} of {len(text_matches)}", f"{1000 * max(health_latencies):.0f}", memory


def check_schema(port: int, count: int) -> None:
    body = {"messages": [{"role": "user", "content": "Invent a book, as JSON."}], "n": count, "max_tokens": 64}
    body |= {"temperature": 1, "seed": 0, "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
    choices = request_json(port, "/v1/chat/completions", body)["choices"]
    texts = [choice["message"]["content"] for choice in choices if choice["finish_reason"] == "stop"]
    n_valid = sum(jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text)) for text in texts)
    print(f"\nUnder a schema: {count} sampled, {len(texts)} finished, {n_valid} valid, {len(set(texts))} distinct")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--precision", default="auto", help="the texts must all be equal only with exact")
    parser.add_argument("-n", type=int, default=128, help="the number of tokens per reply")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sampled", type=int, default=100, help="the number of replies to sample under the schema")
    options = parser.parse_args()
    command = [sys.executable, "-m", "ov_frontend", "serve", options.model, "--port", "0"]
    with subprocess.Popen([*command, "--precision", options.precision], stderr=subprocess.PIPE, text=True) as server:
        try:
            model = ovf.load(options.model, precision=options.precision)
            port = next(int(match[1]) for line in server.stderr if (match := re.search(r":(\d+)/v1", line)))
            model.generate_many(CHATS[:N_CLIENTS], max_tokens=2)
            request_json(port, "/v1/chat/completions", {"messages": CHATS[0], "n": N_CLIENTS, "max_tokens": 2})
            print(f"{describe_cpu()}, tokens a second\n")
            columns = "generate_many", "Server", "Ratio", "Equal texts", "Slowest /health, ms", "MiB at each quarter"
            print_row(*columns, header=True)
            for _ in range(options.rounds):
                print_row(*measure_throughput(model, port, psutil.Process(server.pid), options.n))
            if options.sampled:
                check_schema(port, options.sampled)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
