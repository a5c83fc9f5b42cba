"""Helpers that the benchmarks share."""

import argparse
import platform
import re
import subprocess
from pathlib import Path

import psutil

N_THREADS = psutil.cpu_count(logical=False)


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("--llama", type=Path, required=True, help="the bin directory of a native llama.cpp build")
    return parser


def run_command(*command: object, include_stderr: bool = False) -> str:
    process = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{command[0]} failed: {process.stderr[-400:]}")
    return process.stdout + process.stderr * include_stderr


def describe_cpu() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    names = re.findall(r"model name\s*: (.*)", text)
    features = [flag for flag in ("avx2", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_int8") if flag in text]
    return f"{names[0] if names else platform.processor()} ({', '.join(features)})"


def print_row(*cells: object, header: bool = False) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if header:
        print("|---" * len(cells) + "|")
