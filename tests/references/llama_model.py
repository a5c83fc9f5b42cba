"""Runs a GGUF model on llama.cpp's CPU backend, with its default f16 KV cache."""

import ctypes
import os
import subprocess
from contextlib import contextmanager

import numpy as np

from tests.references.bindings import EmbeddingRows, copy_floats, load_llama_cpp

RANK_POOLING = 4
MTP_CONTEXT_TYPE = 1
DECODE_PROCESS_TYPE = 1
DEFAULT_CONTEXT_LENGTH = 512


class ReferenceContext:
    """A llama_context that holds one sequence."""

    def __init__(self, llama, model, context):
        self.llama = llama
        self.model = model
        self.context = context
        self.vocabulary = llama.llama_model_get_vocab(model)

    def tokenize_text(self, text):
        """Return the token ids of `text`, with special tokens added and parsed."""
        encoded = text.encode()
        buffer = np.zeros(len(encoded) + 8, "i4")
        count = self.llama.llama_tokenize(
            self.vocabulary, encoded, len(encoded), buffer.ctypes.data, len(buffer), True, True
        )
        assert count >= 0, f"llama_tokenize needs a buffer of {-count} tokens"
        return buffer[:count]

    def process_tokens(self, token_ids, use_encoder=False):
        token_ids = np.array(token_ids, "i4")
        output_flags = np.ones(len(token_ids), "i1")
        batch = self.llama.llama_batch_get_one(token_ids.ctypes.data, len(token_ids))
        batch.logits = output_flags.ctypes.data
        status = (self.llama.llama_encode if use_encoder else self.llama.llama_decode)(self.context, batch)
        assert status == 0, f"llama.cpp returned status {status} for a batch of {len(token_ids)} tokens"

    def compute_logits(self, token_ids):
        self.process_tokens(token_ids)
        return self.read_logits(len(token_ids))

    def read_logits(self, row_count):
        count = row_count * self.llama.llama_vocab_n_tokens(self.vocabulary)
        return copy_floats(self.llama.llama_get_logits(self.context), count).reshape(row_count, -1)

    def read_hidden_states(self, row_count):
        """Return the last batch's inputs for a multi-token prediction layer."""
        count = row_count * self.llama.llama_model_n_embd_out(self.model)
        return copy_floats(self.llama.llama_get_embeddings_nextn(self.context), count).reshape(row_count, -1)

    def compute_draft_logits(self, token_ids, hidden_states, start):
        """Run the multi-token prediction layer on tokens from position `start` on, each with its hidden state."""
        llama = self.llama
        batch = llama.llama_batch_ext_init(self.context)
        for position, (token_id, row) in enumerate(zip(token_ids, hidden_states, strict=True), start):
            index = llama.llama_batch_ext_add_token(batch, 0, token_id)
            assert llama.llama_batch_ext_set_embd_state(batch, index, EmbeddingRows(row.ctypes.data, 1, len(row)))
            assert llama.llama_batch_ext_set_pos(batch, index, ctypes.byref(ctypes.c_int(position)))
            assert llama.llama_batch_ext_set_output_logits(batch, index, True)
        status = llama.llama_process(self.context, DECODE_PROCESS_TYPE, batch)
        llama.llama_batch_ext_free(batch)
        assert status == 0, f"llama.cpp returned status {status} for a batch of {len(token_ids)} tokens"
        return self.read_logits(len(token_ids))

    def compute_embedding(self, text):
        llama = self.llama
        self.process_tokens(self.tokenize_text(text), use_encoder=llama.llama_model_has_encoder(self.model))
        is_reranker = llama.llama_pooling_type(self.context) == RANK_POOLING
        width = (llama.llama_model_n_cls_out if is_reranker else llama.llama_model_n_embd_out)(self.model)
        return copy_floats(llama.llama_get_embeddings_seq(self.context, 0), width)


@contextmanager
def open_context(directory, model_path, context_length=DEFAULT_CONTEXT_LENGTH, embeddings=False, is_draft_head=False):
    llama = load_llama_cpp(directory)
    no_accelerators = (ctypes.c_void_p * 1)()
    model_params = llama.llama_model_default_params()
    model_params.devices = ctypes.addressof(no_accelerators)
    model_params.load_mtp = is_draft_head
    model = llama.llama_model_load_from_file(os.fsencode(model_path), model_params)
    assert model, f"llama.cpp cannot load {model_path}"
    params = llama.llama_context_default_params()
    params.n_ctx = params.n_batch = context_length
    params.n_threads = params.n_threads_batch = 1
    params.embeddings = embeddings
    params.ctx_type = MTP_CONTEXT_TYPE if is_draft_head else params.ctx_type
    context = llama.llama_init_from_model(model, params)
    try:
        assert context, f"llama.cpp cannot create a context of {context_length} tokens for {model_path}"
        yield ReferenceContext(llama, model, context)
    finally:
        llama.llama_free(context)
        llama.llama_model_free(model)


def compute_logits(directory, model_path, token_ids):
    """Return the logits at every position."""
    with open_context(directory, model_path, len(token_ids)) as context:
        return context.compute_logits(token_ids)


def compute_draft_logits(directory, model_path, token_ids, draft_count):
    """Return the multi-token prediction layer's logits for each of `draft_count` greedy tokens after `token_ids`."""
    with open_context(directory, model_path) as context:
        context.llama.llama_set_embeddings_nextn(context.context, True, False)
        context.process_tokens(token_ids[:-1])
        hidden_states = np.pad(context.read_hidden_states(len(token_ids) - 1), [(1, 0), (0, 0)])
    rows = []
    start = 0
    with open_context(directory, model_path, is_draft_head=True) as head:
        head.llama.llama_set_embeddings_nextn(head.context, True, True)
        for _ in range(draft_count):
            rows.append(head.compute_draft_logits(token_ids, hidden_states, start)[-1])
            hidden_states = head.read_hidden_states(len(token_ids))[-1:]
            start += len(token_ids)
            token_ids = [int(rows[-1].argmax())]
    return np.stack(rows)


def compute_embeddings(directory, model_path, texts):
    """Return one row for each text: its pooled, unnormalized embedding, or a reranker's scores."""
    rows = []
    for text in texts:
        with open_context(directory, model_path, embeddings=True) as context:
            rows.append(context.compute_embedding(text))
    return np.stack(rows)


def generate_t5_reply(directory, model_path, prompt, max_tokens):
    """Return the token ids of an encoder-decoder's greedy reply, without its end token, and their log probabilities."""
    token_ids = []
    logprobs = []
    with open_context(directory, model_path) as context:
        context.process_tokens(context.tokenize_text(prompt), use_encoder=True)
        token_id = context.llama.llama_model_decoder_start_token(context.model)
        while len(token_ids) < max_tokens:
            (logits,) = context.compute_logits([token_id])
            token_id = int(logits.argmax())
            if context.llama.llama_vocab_is_eog(context.vocabulary, token_id):
                break
            token_ids.append(token_id)
            logprobs.append(logits[token_id] - np.logaddexp.reduce(logits))
    return np.array(token_ids, "i4"), np.array(logprobs, "f4")


def write_dequantized_model(directory, model_path, output_path):
    """Write a copy of the model with f32 weights."""
    command = [directory / "llama-quantize", "--allow-requantize", "--pure", model_path, output_path, "F32"]
    subprocess.run(command, check=True, capture_output=True)
