import json
import re
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner

import ov_frontend as ovf
from ov_frontend import cli
from ov_frontend.runtime import perplexity
from tests.embeddings.tiny_models import write_bert, write_t5
from tests.speech.tiny_models import write_tiny_whisper
from tests.support.hybrids import write_hybrid
from tests.support.tiny_models import write_tiny_model

TEXT = "Le café est prêt.\nThe quick brown fox jumps over the lazy dog, and 12 more follow it home."


def compute_losses(model, token_ids):
    """Return the negative log-likelihood of each token after the first."""
    logits = model.sequence().extend(token_ids, "all")[:-1].astype("f8")
    return np.logaddexp.reduce(logits, 1) - logits[np.arange(len(logits)), token_ids[1:]]


def run_command(*arguments):
    result = CliRunner().invoke(cli.dispatch_command, ["perplexity", *map(str, arguments)], catch_exceptions=False)
    return result.stdout


def test_short_text_scores_every_token_after_the_first(model, monkeypatch):
    monkeypatch.setattr(perplexity, "_MAX_LOGITS_ROWS", 16)
    losses = compute_losses(model, model.tokenize(TEXT))
    expected = np.exp(losses.mean())
    standard_error = expected * losses.std(ddof=1) / len(losses) ** 0.5
    assert model.measure_perplexity(TEXT) == pytest.approx(
        (expected, standard_error, len(losses) + 1, len(losses)), rel=1e-4
    )
    assert type(model.compute_perplexity(TEXT)) is float


@pytest.mark.parametrize(("architecture", "static"), [("llama", False), ("llama", True), ("mamba2", False)])
def test_long_text_scores_second_half_of_each_window(tmp_path, architecture, static):
    write_model = write_tiny_model if architecture == "llama" else write_hybrid
    path = write_model(tmp_path / "m.gguf", architecture, metadata={"tokenizer.ggml.add_bos_token": True})
    model = ovf.load(path, precision="exact", context=21, static=static)
    ids = model.tokenize(TEXT)
    windows = [[model.tokenizer.bos, *ids[start + 1 : start + 21]] for start in range(0, len(ids) - 20, 21)]
    losses = np.concatenate([compute_losses(model, window)[10:] for window in windows])
    actual = model.measure_perplexity(TEXT)
    assert len(windows) > 1 and actual.scored_tokens == 10 * len(windows)
    assert actual.perplexity == pytest.approx(np.exp(losses.mean()), rel=1e-4)


@pytest.mark.parametrize("context", [3, 4, 7, 16])
def test_text_of_under_two_contexts_scores_each_token_once(context):
    for token_count in range(2, 2 * context):
        windows = perplexity._split_into_windows(token_count, context)
        assert [index for _, first, end in windows for index in range(first, end)] == list(range(1, token_count))
        assert all(start >= 0 and end - start <= context for start, _, end in windows)
        assert all(first - start > context // 2 for start, first, _ in windows[1:])


def test_long_text_matches_llama_perplexity(peers, tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf", metadata={"tokenizer.ggml.add_bos_token": True})
    (tmp_path / "text").write_text(TEXT * 4, "utf-8")
    command = [peers / "llama/bin/llama-perplexity", "-m", path, "-f", tmp_path / "text", "-c", "64", "-t", "1"]
    output = subprocess.run(command, capture_output=True, check=True).stderr.decode(errors="replace")
    expected = [float(number) for number in re.search(r"PPL = (\S+) \+/- (\S+)", output).groups()]
    actual = ovf.load(path, precision="exact", context=64).measure_perplexity(TEXT * 4)
    assert [actual.perplexity, actual.standard_error] == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize(("text", "message"), [("", "empty"), ("a", "at least 2 tokens, not 1"), (b"ab", "be a str")])
def test_invalid_text_is_rejected(model, text, message):
    with pytest.raises(ovf.InputError, match=message):
        model.compute_perplexity(text)


@pytest.mark.parametrize("write_model", [write_t5, write_bert, write_tiny_whisper])
def test_model_with_encoder_is_rejected(tmp_path, write_model):
    write_model(tmp_path / "model")
    with pytest.raises(ovf.InputError, match="perplexity needs a decoder-only model"):
        ovf.load(tmp_path / "model").compute_perplexity(TEXT)


def test_command_reads_windows_text_file(model, llama_path, tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-8-sig", newline="\r\n")
    output = run_command(llama_path, tmp_path / "text", "--precision", "exact")
    actual = {name: float(value) for name, value in map(str.split, output.splitlines())}
    assert actual == pytest.approx(model.measure_perplexity(TEXT)._asdict())


def test_command_passes_loading_options(llama_path, tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-16")
    output = run_command(llama_path, tmp_path / "text", "--encoding", "utf-16", "-c", 32, "-ctk", "q4_0", "--json")
    assert json.loads(output) == ovf.load(llama_path, context=32, cache_type="q4_0").measure_perplexity(TEXT)._asdict()
