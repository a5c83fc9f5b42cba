"""Generates the table of architectures in models.md from the builders. A test fails if it is out of date."""

import inspect
import re
from collections import defaultdict
from pathlib import Path

from ov_frontend import models
from ov_frontend.models.architectures import t5

PAGE_PATH = Path(__file__).with_name("models.md")
TABLE_HEADER = "| `general.architecture` | Models | Checked against llama.cpp with | Builder |\n|---|---|---|---|\n"

# The real models that tests or benchmarks run. Every architecture also has a tiny model with random weights.
REAL_MODELS = {"llama": "SmolLM2", "gpt2": "GPT-2", "bert": "MiniLM", "t5": "Flan-T5"}

# Model names, keyed by space-separated architectures.
MODEL_NAMES = {
    "llama": "Llama 1 to 3, Mistral, Mixtral, SmolLM2",
    "llama4": "Llama 4",
    "mistral3": "Ministral 3",
    "mistral4": "Mistral Small 4",
    "qwen2 qwen2moe qwen2vl": "Qwen2 and 2.5",
    "qwen3 qwen3moe qwen3vl qwen3vlmoe": "Qwen3",
    "qwen35 qwen35moe qwen3next": "Qwen3.5, Qwen3-Next",
    "gemma gemma2 gemma3": "Gemma 1 to 3",
    "gemma4": "Gemma 4",
    "phi2 phi3 phimoe": "Phi-2 to 4",
    "gpt2": "GPT-2",
    "gptneox starcoder2 bloom mpt": "Pythia, StarCoder2, BLOOM, MPT",
    "gpt-oss": "GPT-OSS",
    "deepseek2": "DeepSeek V2 and V3, GLM-4.7-Flash",
    "glm4": "GLM-4",
    "glm4moe": "GLM-4.5",
    "granite granitemoe granitehybrid": "Granite 3 and 4",
    "smollm3": "SmolLM3",
    "olmo2 olmoe": "OLMo 2 and 3, OLMoE",
    "command-r cohere2 stablelm": "Command R and A, StableLM",
    "hunyuan-dense hunyuan_vl": "Hunyuan",
    "ernie4_5 ernie4_5-moe": "ERNIE 4.5",
    "seed_oss": "Seed-OSS",
    "mamba mamba2": "Mamba",
    "jamba": "Jamba",
    "falcon-h1": "Falcon-H1",
    "nemotron_h nemotron_h_moe": "Nemotron-H",
    "lfm2 lfm2moe lfm3": "LFM2 and 3",
    "bert": "BERT, RoBERTa, XLM-RoBERTa",
    "nomic-bert": "Nomic BERT",
    "t5": "T5",
    "t5encoder": "T5's encoder",
}


def render_table() -> str:
    model_names = {architecture: name for group, name in MODEL_NAMES.items() for architecture in group.split()}
    architectures_by_row = defaultdict(list)
    for architecture, builder in (models.FAMILIES | models.ENCODERS | {"t5": t5.T5}).items():
        real_model = REAL_MODELS.get(architecture)
        test_weights = f"Real ({real_model}) and random weights" if real_model else "Random weights"
        file_name = Path(inspect.getfile(getattr(builder, "func", builder))).name
        row = f"{model_names[architecture]} | {test_weights} | `{file_name}`"
        architectures_by_row[row].append(f"`{architecture}`")
    rows = (f"| {', '.join(architectures)} | {row} |\n" for row, architectures in architectures_by_row.items())
    return TABLE_HEADER + "".join(rows)


def render_page() -> str:
    return re.sub(
        r"(?m)^\| `general\.architecture`.*\n(\|.*\n)*", lambda _: render_table(), PAGE_PATH.read_text("utf-8")
    )


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), "utf-8")
