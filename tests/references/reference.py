"""What a test calls for reference results. They are replayed from tests/references/recordings."""

import numpy as np
import pytest

from op_table.ggml import RopeMode
from op_table.ggml.graph import Graph
from ov_frontend.formats.gguf_file import read_gguf
from tests.references import ggml_backend, llama_model, store, whisper_model
from tests.references.recorder import RECORDER_KEY

LOGITS_STRIDE = 3


def sample_logits(logits):
    """Return every third logit of each position, starting one token later at each, so that every token is covered."""
    position_count, vocabulary_size = logits.shape
    token_ids = np.arange(0, vocabulary_size, LOGITS_STRIDE) + np.arange(position_count)[:, None]
    return np.take_along_axis(logits, token_ids % vocabulary_size, 1)


def compress_logits(logits):
    """Return `sample_logits(logits)` in f16, whose rounding adds an NMSE of about 4e-8."""
    return sample_logits(logits).astype("f2")


def describe_rope(mode, has_yarn, has_frequency_factors):
    return f"RoPE {RopeMode(mode).name}" + " with YaRN" * has_yarn + " with frequency factors" * has_frequency_factors


def list_graph_features(graph):
    nodes = [node for node in graph.nodes if node.has_effect]
    features = {f"op {node.op}" for node in nodes} | {f"type {leaf.type.name}" for leaf in graph.leaves}
    for node in nodes:
        if node.op == "ROPE":
            features.add(describe_rope(node.params.mode, node.params.ext_factor != 0, any(node.src[2:])))
    return sorted(features)


def list_model_features(model_path):
    return [f"architecture {read_gguf(model_path).metadata['general.architecture']}"]


class Reference:
    """The reference results of one test. Each call is identified by the test's name and the order of its calls."""

    def __init__(self, item):
        self._item = item
        self._recorder = item.config.stash.get(RECORDER_KEY, None)
        self._call_count = 0

    def compute_graph(self, graph, inputs=None):
        """Return ggml's outputs for `graph`. `inputs` maps a leaf's name to its values."""
        return self._get_arrays(
            list_graph_features(graph), lambda directory: ggml_backend.compute_graph(directory, graph, inputs or {})
        )

    def compute_tensor(self, tensor):
        """Return ggml's values of `tensor`."""
        return self.compute_graph(Graph.of(tensor))[0]

    def compute_logits(self, model_path, token_ids, start=0):
        """Return `sample_logits` of llama.cpp's logits, from position `start` on."""

        def compute_arrays(directory):
            return [compress_logits(llama_model.compute_logits(directory, model_path, token_ids)[start:])]

        return self._get_arrays(list_model_features(model_path), compute_arrays)[0].astype("f4")

    def compute_draft_logits(self, model_path, token_ids, draft_count):
        """Return `sample_logits` of the logits of llama.cpp's greedy multi-token prediction after `token_ids`."""

        def compute_arrays(directory):
            return [compress_logits(llama_model.compute_draft_logits(directory, model_path, token_ids, draft_count))]

        return self._get_arrays(list_model_features(model_path), compute_arrays)[0].astype("f4")

    def compute_embeddings(self, model_path, texts):
        """Return llama.cpp's pooled, unnormalized embedding of each text, or a reranker's scores."""
        return self._get_arrays(
            list_model_features(model_path),
            lambda directory: [llama_model.compute_embeddings(directory, model_path, texts)],
        )[0]

    def generate_t5_reply(self, model_path, prompt, max_tokens):
        """Return the token ids of llama.cpp's greedy reply, and their log probabilities."""
        return self._get_arrays(
            list_model_features(model_path),
            lambda directory: llama_model.generate_t5_reply(directory, model_path, prompt, max_tokens),
        )

    def compute_whisper_logits(self, model_path, mel, token_ids):
        """Return `sample_logits` of whisper.cpp's logits."""

        def compute_arrays(directory):
            return [compress_logits(whisper_model.compute_logits(directory, model_path, mel, token_ids))]

        return self._get_arrays(["architecture whisper"], compute_arrays, "whisper.cpp")[0].astype("f4")

    def _get_arrays(self, features, compute_arrays, implementation="llama.cpp"):
        item = self._item
        call_index = self._call_count
        self._call_count += 1
        if self._recorder and (directory := self._recorder.directories[implementation]):
            recording = store.Recording(features, list(compute_arrays(directory)))
            self._recorder.add_recording(item, recording)
            return recording.arrays
        recordings = store.read_recordings(item.path).get(item.name, [])
        if call_index >= len(recordings) or recordings[call_index].features != features:
            option = " --whisper WHISPER_BUILD_DIRECTORY" if implementation == "whisper.cpp" else ""
            pytest.fail(
                f"call {call_index} of {item.nodeid} has no recorded {implementation} result for {features}; "
                f"record it with `{store.RECORD_COMMAND}{option} {item.nodeid.partition('::')[0]}`",
                pytrace=False,
            )
        return [array.copy() for array in recordings[call_index].arrays]
