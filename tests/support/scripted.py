"""Makes a model prefer given replies. A constraint still masks their tokens."""

import numpy as np

from ov_frontend.runtime.generation.request import GenerationRequest


def create_scripted_logits(request, token_ids, end_token_id, n_vocab):
    """Return logits that prefer the next of `token_ids`, then the end token, and then tokens that close JSON."""
    logits = np.zeros(n_vocab, "f4")
    logits[[*b'"}', end_token_id]] = 100, 200, 300
    if next_ids := token_ids[len(request.pieces) :]:
        logits[next_ids[0]] = 400
    return logits


def script_replies(monkeypatch, model, select_reply):
    """`select_reply` maps a prompt's text to the text of its reply."""
    sample_next_token = GenerationRequest.sample_next_token
    scripts = {}

    def sample_scripted_token(request, _):
        if request not in scripts:
            reply = select_reply(model.detokenize(request.token_ids))
            scripts[request] = model.tokenizer.tokenize(reply, add_special=False, parse_special=True)
        logits = create_scripted_logits(request, scripts[request], model.tokenizer.eos, model.n_vocab)
        return sample_next_token(request, logits)

    monkeypatch.setattr(GenerationRequest, "sample_next_token", sample_scripted_token)
