"""One fuzz target per reader: `generate_file` returns a corrupt file, and `exercise_file` runs the public API on it."""

import json
import os
import re
import struct
import zipfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import ov_frontend as ovf
from op_table.ggml.types import TYPES, get_type
from op_table.registry import TRANSLATORS
from ov_frontend import explore, models
from ov_frontend.formats.gguf_file import read_gguf
from ov_frontend.formats.whisper_bin import read_whisper_bin
from ov_frontend.models.architectures.t5 import T5
from ov_frontend.runtime.generation.settings import GenerationSettings
from ov_frontend.text.chat.template import ChatTemplate
from ov_frontend.text.tokenizer import _CODECS, Tokenizer
from tests.embeddings.tiny_models import write_bert, write_t5
from tests.fuzz.mutations import (
    INTEGERS,
    JSON_ONLY_VALUES,
    corrupt_bytes,
    create_fuzzed_zip,
    encode_gguf_header,
    encode_json,
    mutate_value,
    read_zip_members,
)
from tests.speech import tiny_models as speech
from tests.support.families import TINY_MODELS, write_family
from tests.support.hybrids import HYBRIDS, write_hybrid
from tests.support.tiny_models import write_tiny_model
from tests.text.vocabularies import build_character_map, make_spm_file

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "golden"
TEXT = "hello <|im_start|> naïve 123 模"


def run_actions(*actions):
    """Run all `actions`, since each reaches different code, and return whether none raised an `ovf.Error`."""
    n_succeeded = 0
    for action in actions:
        try:
            action()
            n_succeeded += 1
        except ovf.Error as error:
            assert not re.search("bad_alloc|[Ff]ailed to allocate", str(error)), "an allocation reached RLIMIT_DATA"
    return n_succeeded == len(actions)


class KeyTrackingMetadata(dict):
    """Metadata that records every key that is looked up, present or not."""

    def __init__(self, values):
        super().__init__(values)
        self.accessed_keys = set()

    def __contains__(self, key):
        self.accessed_keys.add(key)
        return super().__contains__(key)

    def get(self, key, default=None):
        return self[key] if key in self else default


class GGUFFuzzTarget:
    def __init__(self, directory):
        self.directory = directory
        self.get_tiny_model = cache(self._create_tiny_model)
        self.writers = {name: partial(write_family, name=name) for name in TINY_MODELS}
        self.writers |= {name: partial(write_hybrid, architecture=name) for name in HYBRIDS}
        self.writers |= {name: partial(write_bert, architecture=name) for name in ("bert", "nomic-bert")}
        self.writers |= {name: partial(write_t5, architecture=name) for name in ("t5", "t5encoder")}
        self.writers["llama"] = write_tiny_model
        self.writers["reranker"] = partial(write_bert, n_labels=1, settings={"pooling_type": 4})
        tokenizer_metadata = make_spm_file(precompiled_charsmap=build_character_map({"a": "b"})).metadata
        for codec in _CODECS:
            self.writers[f"tokenizer {codec}"] = partial(
                write_tiny_model, metadata=tokenizer_metadata | {"tokenizer.ggml.model": codec}
            )

    def _create_tiny_model(self, name):
        """Return the tiny model `name`, and the metadata keys to mutate, which include all that are read from it."""
        file = read_gguf(self.writers[name](self.directory / name))
        tracked_file = replace(file, metadata=KeyTrackingMetadata(file.metadata))
        build_model = (
            T5 if models.is_t5(file) else models.build_encoder if models.has_encoder(file) else models.build_decoder
        )
        run_actions(
            lambda: build_model(tracked_file),
            lambda: GenerationSettings.from_file(tracked_file),
            lambda: ChatTemplate(tracked_file, Tokenizer(tracked_file)).tokenize_messages(
                [{"role": "user", "content": TEXT}]
            ),
        )
        extra_keys = {"general.alignment", "split.count", "tokenizer.ggml.suppress_tokens"}
        extra_keys.add(f"{file.metadata['general.architecture']}.pooling_type")
        return file, sorted(tracked_file.metadata.accessed_keys | file.metadata.keys() | extra_keys)

    def generate_file(self, rng):
        file, keys = self.get_tiny_model(rng.choice(list(self.writers)))
        metadata = dict(file.metadata)
        entries = []
        data = bytearray()
        for tensor in file.tensors.values():
            entries.append([tensor.name, list(tensor.ne), tensor.type.id, len(data)])
            data += tensor.data.tobytes() + bytes(-len(tensor.data) % 32)
        for _ in range(rng.choice([1, 1, 2, 3])):
            random_draw = rng.random()
            key = rng.choice(keys)
            entry = rng.choice(entries)
            if random_draw < 0.7:
                metadata[key] = mutate_value(rng, metadata.get(key, rng.choice([1, 1.0])))
            elif random_draw < 0.78:
                metadata.pop(key, None)
            elif random_draw < 0.9:
                axis = rng.randrange(4)
                entry[1][axis] = rng.choice([*INTEGERS, *[0, 1, 2, entry[1][axis] // 2, entry[1][axis] - 1] * 6])
            elif random_draw < 0.96:
                entry[2] = rng.choice(TYPES).id
            else:
                entries.remove(entry)
        header = encode_gguf_header(metadata, entries)
        return corrupt_bytes(rng, header + data, range(len(header))) if rng.random() < 0.1 else header + data

    def exercise_file(self, path):
        def round_trip_text():
            tokenizer = ovf.load_tokenizer(path)
            tokenizer.detokenize(tokenizer.tokenize(TEXT, parse_special=True))

        def run_model():
            model = ovf.load(path)
            if isinstance(model, ovf.EmbeddingModel):
                run_actions(lambda: model.embed([TEXT]), lambda: model.rerank("a", ["b"]))
            else:
                model.generate([1, 2, 3], max_tokens=2)
                run_actions(lambda: model.chat([{"role": "user", "content": "hi"}], max_tokens=1))

        return run_actions(lambda: repr(explore.inspect(path)), round_trip_text, run_model)


class WhisperFuzzTarget:
    def __init__(self, directory):
        self.model_paths = [
            speech.write_tiny_whisper(directory / type_name, type_name) for type_name in ("F16", "Q8_0")
        ]

    def generate_file(self, rng):
        model_path = rng.choice(self.model_paths)
        content = model_path.read_bytes()
        vocabulary_offset = 56 + speech.FILTERS.nbytes
        name_offsets = [content.index(name.encode()) for name in read_whisper_bin(model_path).tensors]
        if rng.random() < 0.1:  # a well-formed file with other hyperparameters
            sizes = {name: rng.choice([1, 2, 3, 4, 8, 32, 300]) for name in rng.sample(speech.HPARAM_NAMES, 2)}
            return speech.write_tiny_whisper(model_path.with_name("resized"), **sizes).read_bytes()
        offset_groups = [
            range(4, 56, 4),
            range(56, vocabulary_offset, 4),
            range(vocabulary_offset, vocabulary_offset + 5 * 256),
            [offset - distance for offset in name_offsets for distance in range(0, 28, 4)],
        ]
        for _ in range(rng.choice([1, 1, 2])):
            content = corrupt_bytes(rng, content, rng.choice(offset_groups))
        return content

    def exercise_file(self, path):
        def transcribe_noise():
            ovf.load(path).transcribe(speech.create_noise(1), temperature=0, word_timestamps=True)

        return run_actions(lambda: repr(explore.inspect(path)), transcribe_noise)


class GraphFuzzTarget:
    def __init__(self, directory):
        self.paths_by_op = [sorted(GOLDEN_DIRECTORY.glob("*.ggraph"))]
        if corpus := os.environ.get("OV_FRONTEND_CORPUS"):
            smallest_paths = (
                sorted(op.iterdir(), key=os.path.getsize)[:8] for op in sorted(Path(corpus).glob("ops/*/"))
            )
            self.paths_by_op += smallest_paths

    def generate_file(self, rng):
        members = read_zip_members(rng.choice(rng.choice(self.paths_by_op)))
        document = json.loads(members["graph.json"])
        if rng.random() < 0.25:
            self._enlarge_dimension(rng, document["tensors"])
        else:
            for _ in range(rng.choice([1, 1, 2])):
                self._mutate_tensor(rng, rng.choice(document["tensors"]), len(document["tensors"]))
        if rng.random() < 0.2:
            document = mutate_value(rng, document, JSON_ONLY_VALUES)
        members["graph.json"] = encode_json(document)
        return create_fuzzed_zip(rng, members, [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED] * 9 + [zipfile.ZIP_LZMA])

    def _enlarge_dimension(self, rng, tensors):
        """Enlarge one dimension, in the result only or in all tensors so that shapes still match. Drop leaf data."""
        axis = rng.randrange(4)
        old_size = tensors[-1]["ne"][axis]
        new_size = rng.choice([2**10, 2**16, 2**22, 2**26, 2**29])
        for tensor in rng.choice([tensors, tensors[-1:]]):
            tensor["ne"] = [
                new_size if size == old_size and (old_size > 1 or index == axis) else size
                for index, size in enumerate(tensor["ne"])
            ]
            self._set_contiguous_layout(tensor, get_type(tensor["type"]))
            if tensor.pop("data", None):
                tensor["role"] = "input"

    def _set_contiguous_layout(self, tensor, type_):
        ne = tensor["ne"]
        row_bytes = tensor["ne"][0] // type_.block_size * type_.block_bytes
        tensor.update(type=type_.name, nb=[type_.block_bytes, row_bytes, row_bytes * ne[1], row_bytes * ne[1] * ne[2]])
        tensor.pop("result", None)

    def _mutate_tensor(self, rng, tensor, n_tensors):
        """Mutate `tensor`. Most mutations leave a loadable graph, so that they reach the translators."""
        random_draw = rng.random()
        is_node = bool(tensor.get("src"))
        if random_draw < 0.35 and is_node:
            words = tensor.setdefault("op_params", [0] * 16)
            (float_bits,) = struct.unpack(
                "i", struct.pack("f", rng.choice([0.5, -1, 3e38, float("inf"), float("nan")]))
            )
            word_index = rng.randrange(min(16, 2 + max((i for i, word in enumerate(words) if word), default=0)))
            words[word_index] = rng.choice([float_bits, *(n for n in INTEGERS if -(2**31) <= n < 2**31)])
        elif random_draw < 0.45 and is_node:
            tensor["op"] = rng.choice(sorted(TRANSLATORS))
        elif random_draw < 0.55 and is_node:
            tensor["src"][rng.randrange(len(tensor["src"]))] = rng.choice([None, *range(n_tensors)])
        elif random_draw < 0.65:
            tensor["nb"][rng.randrange(4)] = rng.choice([0, 4, 8, 64, 2**20, 2**40])
        elif random_draw < 0.7:
            tensor.update(rng.choice([{"role": "weight"}, {"role": "state"}, {"cache": "slots"}, {"cache": "append"}]))
        elif random_draw < 0.8:
            self._set_contiguous_layout(tensor, rng.choice(TYPES[:8] * 3 + TYPES))
        else:
            axis = rng.randrange(4)
            tensor["ne"][axis] = rng.choice([0, 1, 2, 3, tensor["ne"][axis] // 2, 2**16, 2**24, 2**31 - 1])
            self._set_contiguous_layout(tensor, get_type(tensor["type"]))

    def exercise_file(self, path):
        return run_actions(
            lambda: repr(explore.inspect(path)), lambda: ovf.convert(path), lambda: ovf.run(ovf.Graph.load(path))
        )


class SequenceFuzzTarget:
    def __init__(self, directory):
        self.model = ovf.load(GOLDEN_DIRECTORY / "hybrid.gguf")
        self.expected_logits = self.model.sequence().extend([1, 2])

    def generate_file(self, rng):
        members = read_zip_members(rng.choice(sorted(GOLDEN_DIRECTORY.glob("*.sequence"))))
        header = json.loads(members["sequence.json"])
        random_draw = rng.random()
        if random_draw < 0.5:
            header = mutate_value(rng, header, JSON_ONLY_VALUES)
        elif random_draw < 0.7:  # change n_tokens consistently in all members
            old_n_tokens = header["n_tokens"]
            header["n_tokens"] = rng.choice([0, 1, 31, 32, 33, 511, 512, 513])
            for name in members.keys() - {"state", "sequence.json"}:
                members[name] = members[name][: len(members[name]) // old_n_tokens] * header["n_tokens"]
        elif random_draw < 0.8:
            name = rng.choice(list(members))
            members[name] = bytes([rng.choice([0, 0x7B, 0x7F, 0xFF])]) * len(members[name])
        members["sequence.json"] = encode_json(header)
        return create_fuzzed_zip(rng, members, [zipfile.ZIP_STORED] * 30 + [zipfile.ZIP_DEFLATED])

    def exercise_file(self, path):
        accepted = run_actions(lambda: self.model.sequence(path).extend([3, 4]))
        assert (self.model.sequence().extend([1, 2]) == self.expected_logits).all(), (
            "the file changed another sequence's logits"
        )
        return accepted


FUZZ_TARGETS = {
    "gguf": GGUFFuzzTarget,
    "whisper": WhisperFuzzTarget,
    "ggraph": GraphFuzzTarget,
    "sequence": SequenceFuzzTarget,
}
