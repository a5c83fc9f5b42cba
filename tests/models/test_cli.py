import json
import os
import subprocess
import sys

import pytest

GREEDY_FLAGS = ("--temp", "0", "--precision", "exact", "--ignore-eos", "-n", "12")


def run_command(*arguments, stdin=b""):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}  # the default encoding of a pipe on Windows
    process = subprocess.run(
        [sys.executable, "-m", "ov_frontend", *arguments], input=stdin, capture_output=True, env=environment
    )
    return process.returncode, process.stdout.decode(), process.stderr.decode()


def test_run_prints_only_the_reply(llama_path, model):
    options = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
    exit_code, stdout, stderr = run_command("run", llama_path, "~/héllo * $$", *GREEDY_FLAGS)
    assert (exit_code, stdout) == (0, model.chat([{"role": "user", "content": "~/héllo * $$"}], **options).text + "\n")
    assert "reply: 12 tokens" in stderr
    _, stdout, _ = run_command("run", llama_path, "-", "--raw", *GREEDY_FLAGS, stdin="héllo".encode("utf-8-sig"))
    assert stdout == model.generate("héllo", **options).text + "\n"


def test_run_follows_grammar_file_and_logit_bias(llama_path, model, tmp_path):
    (path := tmp_path / "answer.gbnf").write_bytes('# Answer\r\nroot ::= "é" [xy]{4}\r\n'.encode("utf-8-sig"))
    (token_id,) = model.tokenize("x", add_special=False)
    flags = ("--grammar-file", path, "-l", f"{token_id}-inf", "--dry-multiplier", "1", "--dry-sequence-breaker", "none")
    assert run_command("run", llama_path, "Hi", "--precision", "exact", *flags)[:2] == (0, "éyyyy\n")


def test_chat_drops_oldest_turns_and_reports_it(llama_path):
    exit_code, _, stderr = run_command("chat", llama_path, "-c", "100", *GREEDY_FLAGS, stdin=b"one two three\n" * 5)
    assert (exit_code, stderr.count("reply: 12 tokens")) == (0, 5)
    assert "is full: dropped the" in stderr


def test_chat_reads_utf_8(llama_path, model):
    reply = model.chat([{"role": "user", "content": "こんにちは"}], max_tokens=12, temperature=0, ignore_eos=True)
    assert (
        run_command("chat", llama_path, *GREEDY_FLAGS, stdin="こんにちは\r\n/exit\r\n".encode("utf-8-sig"))[1]
        == reply.text + "\n"
    )


def test_bench_prints_json_results(llama_path):
    _, stdout, _ = run_command("bench", llama_path, "-p", "16", "-n", "4", "-r", "1", "--json")
    assert json.loads(stdout).keys() == {"load_seconds", "pp16", "tg4"}


def test_devices_lists_cpu():
    assert run_command("devices")[1].startswith("CPU\t")


@pytest.mark.parametrize(
    ("contents", "message"), [(b"<!DOCTYPE html>", "HTML"), (b"GGUF\3\0\0\0\1", "truncated"), (None, "模型.gguf")]
)
def test_invalid_file_prints_one_line_and_exits_with_1(tmp_path, contents, message):
    if contents:
        (tmp_path / "模型.gguf").write_bytes(contents)
    exit_code, stdout, stderr = run_command("run", tmp_path / "模型.gguf", "hi")
    assert (exit_code, stdout, len(stderr.splitlines())) == (1, "", 1)
    assert message in stderr


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
@pytest.mark.parametrize("arguments", [["--help"], ["serve", "--help"]])
def test_help_imports_neither_openvino_nor_numpy(arguments):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ov_frontend", *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.stdout.startswith("Usage: ov-frontend")
    assert "click" in modules
    assert not {"openvino", "numpy"} & modules


def test_command_starts_with_eager_imports_and_no_serve_extra():
    program = """
import sys
if hasattr(sys, "set_lazy_imports_filter"):  # import eagerly, as Python 3.14 does
    sys.set_lazy_imports_filter(lambda importer, *_: not importer.startswith(("ov_frontend", "op_table")))
sys.modules.update(dict.fromkeys(["pydantic", "python_multipart", "starlette", "uvicorn"]))
import ov_frontend.cli
assert "openvino" in sys.modules
ov_frontend.cli.main()
"""
    process = subprocess.run([sys.executable, "-c", program, "serve", "model.gguf"], capture_output=True, text=True)
    assert process.returncode == 1
    assert 'pip install "ov-frontend[serve]"' in process.stderr


def test_convert_reports_subprocess_error_and_leaves_no_files(llama_path, tmp_path):
    exit_code, stdout, stderr = run_command("convert", llama_path, "-o", tmp_path / "out", "--chunk", "4")
    assert (exit_code, stdout, len(stderr.splitlines())) == (1, "", 1)
    assert "static models" in stderr and not list(tmp_path.iterdir())
