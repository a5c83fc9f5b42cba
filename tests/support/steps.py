"""Observes the steps that a model runs."""


def record_step_lengths(model, monkeypatch):
    """Return a list that receives, for each later step of `model`, the new token count of each sequence."""
    step_lengths = []
    run_step = model.runner.run

    def record_step(step):
        step_lengths.append([len(sequence.token_ids) for sequence in step.sequences])
        return run_step(step)

    monkeypatch.setattr(model.runner, "run", record_step)
    return step_lengths


def assert_replies_match(actual, expected):
    """Both replies need `logprobs`, which reveal a wrong state that leaves the tokens unchanged."""
    assert (actual.tokens, actual.text, actual.finish_reason) == (
        expected.tokens,
        expected.text,
        expected.finish_reason,
    )
    differences = (abs(a.logprob - b.logprob) for a, b in zip(actual.logprobs, expected.logprobs, strict=True))
    assert max(differences) < 1e-3
