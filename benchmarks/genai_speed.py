"""Times OpenVINO GenAI in a separate virtual environment: MODEL N_PROMPT N_NEW REPETITIONS [ATTENTION_BACKEND]."""

import json
import statistics
import sys
import timeit

sys.modules["openvino_telemetry"] = None  # disables telemetry, as ov_frontend does

import numpy as np  # noqa: E402
import openvino  # noqa: E402
import openvino_genai  # noqa: E402

properties = {"ATTENTION_BACKEND": sys.argv[5]} if sys.argv[5:] else {}
pipeline = openvino_genai.LLMPipeline(sys.argv[1], "CPU", **properties)
n_prompt, n_new, repetitions = map(int, sys.argv[2:5])


def measure_median_seconds(n_input_tokens: int, n_output_tokens: int) -> float:
    def generate_tokens() -> None:
        token_ids = openvino.Tensor(np.random.default_rng().integers(100, 10_000, (1, n_input_tokens)))
        pipeline.generate(token_ids, max_new_tokens=n_output_tokens, ignore_eos=True, do_sample=False)

    return statistics.median(timeit.repeat(generate_tokens, number=1, repeat=repetitions + 1)[1:])


print(json.dumps([n_prompt / measure_median_seconds(n_prompt, 1), n_new / measure_median_seconds(1, n_new)]))
