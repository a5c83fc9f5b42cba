"""The `bench` command."""

__lazy_modules__ = ["ov_frontend.progress", "ov_frontend.runtime.text_model"]

import json
import random
import statistics
import time
from collections.abc import Callable

import click

from op_table.errors import InputError
from ov_frontend.cli.options import JSON_OPTION, add_text_model_options
from ov_frontend.progress import create_progress_bar
from ov_frontend.runtime.text_model import TextModel


@click.command("bench")
@add_text_model_options
@click.option("-p", "--n-prompt", type=click.IntRange(0), default=512, show_default=True)
@click.option("-n", "--n-gen", type=click.IntRange(0), default=64, show_default=True)
@click.option("-d", "--n-depth", type=click.IntRange(0), default=0, help="Cached tokens before the timed ones.")
@click.option("-r", "--repetitions", type=click.IntRange(1), default=5, show_default=True)
@JSON_OPTION
def benchmark_model(
    load_model: Callable[[], TextModel], n_prompt: int, n_gen: int, n_depth: int, repetitions: int, as_json: bool
) -> None:
    """Measure prefill and generation speed, in tokens per second."""
    start = time.perf_counter()
    model = load_model()
    results = {"load_seconds": time.perf_counter() - start}

    prefix = random.choices(range(model.n_vocab), k=n_depth)  # the first run caches these tokens

    def time_generation(n_prompt_tokens: int, n_new_tokens: int) -> float:
        # New random tokens miss the prefix cache. Speculation is off because random text degenerates into repetition.
        prompt = prefix + random.choices(range(model.n_vocab), k=n_prompt_tokens)
        start = time.perf_counter()
        model.generate(prompt, max_tokens=n_new_tokens, ignore_eos=True, speculate=False)
        return time.perf_counter() - start

    # The default sizes may exceed a short context, and a rate must count only the tokens that ran.
    if (token_budget := model.context - n_depth - 1) < 0:
        raise InputError(f"--n-depth {n_depth} must be less than the context length, {model.context}")
    n_prompt, n_gen = (min(n_tokens, token_budget) for n_tokens in (n_prompt, n_gen))
    for name, n_tokens, sizes in ((f"pp{n_prompt}", n_prompt, (n_prompt, 1)), (f"tg{n_gen}", n_gen, (1, n_gen))):
        if n_tokens:
            durations = []
            with create_progress_bar(name, repetitions + 1) as bar:
                for _ in range(repetitions + 1):
                    durations.append(time_generation(*sizes))
                    bar.update()
            results[name] = n_tokens / statistics.median(durations[1:])  # the first run is a warm-up
    click.echo(
        json.dumps(results) if as_json else "\n".join(f"{name:14}{value:9.1f}" for name, value in results.items())
    )
