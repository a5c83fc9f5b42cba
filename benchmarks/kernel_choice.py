"""Compares the default with kernels="openvino": seconds to transcribe, or to generate a reply, excluding loading."""

import argparse
import statistics
import time

from common import describe_cpu, print_row

import ov_frontend as ovf

PROMPT = "Summarize: The house at the end of the street is old, and its roof leaks, but the family likes its garden."


def measure_call(model: ovf.SpeechModel | ovf.TextModel, options: argparse.Namespace) -> tuple[float, str]:
    """Return the seconds and the text."""
    start = time.perf_counter()
    if isinstance(model, ovf.SpeechModel):
        text = model.transcribe(options.audio, "en").text
    else:
        text = model.generate(PROMPT, max_tokens=options.tokens, temperature=0, ignore_eos=True).text
    return time.perf_counter() - start, text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="Whisper or T5 models")
    parser.add_argument("--audio", help="English speech, for a Whisper model")
    parser.add_argument("--tokens", type=int, default=64, help="the length of a reply")
    parser.add_argument("--rounds", type=int, default=5, help="the number of runs of each variant, after a warm-up")
    options = parser.parse_args()
    print(f"{describe_cpu()}\n")
    print_row("Model", "Default", "Standard operations", "Ratio", "Same text", header=True)
    for source in options.models:
        models = [ovf.load(source, kernels=kernels) for kernels in ("auto", "openvino")]
        # The variants alternate, so that drift in the machine's speed affects both equally.
        warm_up, *rounds = ([measure_call(model, options) for model in models] for _ in range(1 + options.rounds))
        default, standard = (statistics.median(seconds for seconds, _ in runs) for runs in zip(*rounds, strict=True))
        cells = f"{default:.3f}", f"{standard:.3f}", f"{standard / default:.2f}", warm_up[0][1] == warm_up[1][1]
        print_row(models[0].path.name, *cells)


if __name__ == "__main__":
    main()
