"""Compares greedy transcription with whisper.cpp and faster-whisper: time, excluding loading, and word error rate."""

import argparse
import json
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from common import N_THREADS, describe_cpu, print_row, run_command

import ov_frontend as ovf

type TranscriptionResult = tuple[float, str]  # seconds and text

FASTER_WHISPER_SCRIPT = """
import json, sys, time, faster_whisper
model_directory, audio, threads = sys.argv[1:]
model = faster_whisper.WhisperModel(model_directory, compute_type="int8", cpu_threads=int(threads))
start = time.perf_counter()
text = "".join(segment.text for segment in model.transcribe(audio, "en", beam_size=1, best_of=1)[0])
print(json.dumps([time.perf_counter() - start, text]))
"""


def measure_ov_frontend(model: ovf.SpeechModel, audio: Path) -> TranscriptionResult:
    start = time.perf_counter()
    text = model.transcribe(audio, "en").text
    return time.perf_counter() - start, text


def measure_whisper_cpp(program: Path, model: Path, audio: Path) -> TranscriptionResult:
    command = [program, "-m", model, "-f", audio, "-t", str(N_THREADS), "-bs", "1", "-bo", "1", "-l", "en"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    milliseconds = dict(re.findall(r"(load|total) time = +([\d.]+) ms", process.stderr))
    seconds = (float(milliseconds["total"]) - float(milliseconds["load"])) / 1000
    return seconds, re.sub(r"\[[^]]*\]", "", process.stdout)


def measure_faster_whisper(python: Path, model_directory: Path, audio: Path) -> TranscriptionResult:
    seconds, text = json.loads(run_command(python, "-c", FASTER_WHISPER_SCRIPT, model_directory, audio, N_THREADS))
    return seconds, text


def compute_word_error_rate(reference: str, text: str) -> float:
    expected_words, actual_words = (re.findall(r"\w+(?:'\w+)?", transcript.lower()) for transcript in (reference, text))
    distances = list(range(len(actual_words) + 1))
    for i, expected_word in enumerate(expected_words, 1):
        previous_row = distances
        distances = [i]
        for j, actual_word in enumerate(actual_words):
            distances.append(
                min(previous_row[j] + (expected_word != actual_word), previous_row[j + 1] + 1, distances[j] + 1)
            )
    return distances[-1] / len(expected_words)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a whisper.cpp .bin file")
    parser.add_argument("audio", type=Path, help="English speech")
    parser.add_argument("--reference", type=Path, help="the reference transcript; default: the last runtime's")
    parser.add_argument("--whisper-cli", type=Path, help="whisper-cli from a native build")
    parser.add_argument("--faster-whisper", type=Path, nargs=2, metavar=("PYTHON", "MODEL_DIRECTORY"))
    parser.add_argument("--rounds", type=int, default=3, help="the number of runs of each runtime")
    options = parser.parse_args()
    runtimes: dict[str, Callable[[Path], TranscriptionResult]] = {
        "ov-frontend": partial(measure_ov_frontend, ovf.load(options.model))
    }
    if options.faster_whisper:
        runtimes["faster-whisper int8"] = partial(measure_faster_whisper, *options.faster_whisper)
    if options.whisper_cli:
        runtimes["whisper.cpp"] = partial(measure_whisper_cpp, options.whisper_cli, options.model)

    # The runtimes alternate, so that drift in the machine's speed affects all equally.
    rounds = [[measure_runtime(options.audio) for measure_runtime in runtimes.values()] for _ in range(options.rounds)]
    reference = options.reference.read_text() if options.reference else rounds[0][-1][1]
    medians = [statistics.median(seconds for seconds, _ in results) for results in zip(*rounds, strict=True)]
    print(f"{describe_cpu()}. {options.model.name} on {options.audio.name}.\n")
    print_row("Runtime", "Seconds", "First round", "Times ov-frontend's", "Word error rate", header=True)
    for name, seconds, (first_round_seconds, text) in zip(runtimes, medians, rounds[0], strict=True):
        cells = (f"{seconds:.3f}", f"{first_round_seconds:.3f}", f"{seconds / medians[0]:.2f}")
        print_row(name, *cells, f"{compute_word_error_rate(reference, text):.2%}")


if __name__ == "__main__":
    main()
