"""Measures the mean KL divergence of each `cache_type` from a prefill with the f16 cache."""

import argparse
from pathlib import Path

import numpy as np
from common import describe_cpu, print_row
from fidelity import TEXTS, compute_mean_kl

import ov_frontend as ovf
from ov_frontend.runtime.cache.base import SequenceState
from ov_frontend.runtime.runners.step import ScheduledSequence, StepInput

N_PREFIX = 96
N_SCORED = 128


def compute_decode_logits(model: ovf.TextModel, token_ids: list[int], rejected_count: int) -> np.ndarray:
    """Each step also has `rejected_count` draft tokens, which are then trimmed."""
    draft_ids = model.tokenize(TEXTS["code"])
    state = SequenceState()
    model.runner.run(StepInput([ScheduledSequence(state, token_ids[:N_PREFIX], 1)]))
    rows = []
    for index, token_id in enumerate(token_ids[N_PREFIX:]):
        step_ids = [token_id, *draft_ids[index * rejected_count :][:rejected_count]]
        rows.append(model.runner.run(StepInput([ScheduledSequence(state, step_ids, len(step_ids))])).logits[0])
        model.runner.cache.trim_sequence(state, N_PREFIX + index + 1)
    return np.array(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    print(f"{describe_cpu()}\n")
    print_row("Cache type", "Prefill", "Decode", "Decode with 4 rejected draft tokens", header=True)
    reference = None
    for cache_type in ("f16", "q8_0", "q4_0"):
        with ovf.load(options.model, threads=options.threads, cache_type=cache_type) as model:
            token_ids = model.tokenize(TEXTS["manual"])[: N_PREFIX + N_SCORED]
            results = [model.sequence().extend(token_ids, "all")[N_PREFIX:]]
            results += [compute_decode_logits(model, token_ids, rejected_count) for rejected_count in (0, 4)]
        reference = results[0] if reference is None else reference
        print_row(cache_type, *(f"{compute_mean_kl(reference, logits):.2g}" for logits in results))


if __name__ == "__main__":
    main()
