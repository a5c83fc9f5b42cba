"""Builds the graphs of the tokenizer model, from strings to padded token ids, and of the detokenizer model."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ov_frontend.exports.string_ir import LayerPort, StringIR, pack_strings
from ov_frontend.models.encoder import ATTENTION_MASK, TOKEN_TYPE_IDS
from ov_frontend.models.inputs import INPUT_IDS

_MAX_LENGTH = np.iinfo("i4").max - 64


def get_token_alias(token: int) -> bytes:
    """Return a unique byte string for `token` that cannot occur in UTF-8 text."""
    return b"\xff%d\xff" % token


class TokenizerGraphBuilder:
    """Builds the ops that normalize a batch of texts and split it into words.

    Patterns use PCRE2 syntax, and are not applied to special tokens.
    """

    _strings: list[LayerPort]

    def __init__(self, special_token_pattern: str) -> None:
        self.ir = ir = StringIR("tokenizer")
        strings = ir.add_op("StringTensorUnpack", [ir.add_input("string_input", "string", 1)], 3, 15)
        batch_size = ir.add_standard_op(
            "Gather", ir.add_standard_op("ShapeOf", strings[0], opset=3, output_type="i32"), 0, 0, opset=8, batch_dims=0
        )
        ends = batch_size, ir.add_standard_op("Add", batch_size, 1, auto_broadcast="numpy")
        rows = [
            ir.add_standard_op("Range", start, end, 1, opset=4, output_type="i32") for start, end in enumerate(ends)
        ]
        self._set_split_outputs(ir.add_op("SpecialTokensSplit", [*rows, *strings, special_token_pattern], 6))

    def replace_pattern(self, pattern: str, replacement: str) -> None:
        self._normalize_strings("RegexNormalization", pattern, replacement, global_replace=True)

    def map_characters(self, character_map: bytes) -> None:
        flags = dict.fromkeys(("add_dummy_prefix", "remove_extra_whitespaces", "escape_whitespaces"), False)
        self._normalize_strings("CharsMapNormalization", np.frombuffer(character_map, "u1"), **flags)

    def split_words(self, pattern: str, behavior: str = "isolate") -> None:
        inputs = [*self._rows, *self._strings, self._are_special, pattern]
        self._set_split_outputs(
            self.ir.add_op("RegexSplit", inputs, 6, behaviour=behavior, invert=False, max_splits=-1)
        )

    def replace_with_aliases(self, tokens: Mapping[bytes, int]) -> None:
        """Replace each word that is a key of `tokens` with its alias, so that it is encoded as one token."""
        ir = self.ir
        (begins, ends, string_bytes) = self._strings
        *offsets, alias_bytes = pack_strings(map(get_token_alias, tokens.values()))
        (alias_indices,) = ir.add_op(
            "VocabEncoder", [*self._strings, *pack_strings(tokens), list(range(1, len(tokens) + 1)), 0]
        )
        has_alias = ir.add_standard_op("Greater", alias_indices, 0, auto_broadcast="numpy")
        new_offsets = []
        for word_offsets, table in zip((begins, ends), offsets, strict=True):
            alias_offsets = ir.add_standard_op("Gather", [0, *table], alias_indices, 0, opset=8, batch_dims=0)
            word_offsets = ir.add_standard_op("Add", word_offsets, len(alias_bytes), auto_broadcast="numpy")
            new_offsets.append(
                ir.add_standard_op("Select", has_alias, alias_offsets, word_offsets, auto_broadcast="numpy")
            )
        self._strings = [*new_offsets, ir.add_standard_op("Concat", alias_bytes, string_bytes, axis=0)]

    def encode_words(self, op_type: str, *inputs: Any, **attributes: Any) -> list[LayerPort]:
        return self.ir.add_op(op_type, [*self._rows, *self._strings, *inputs], 3, **attributes)

    def _set_split_outputs(self, outputs: list[LayerPort]) -> None:
        self._rows = outputs[:2]
        self._strings = outputs[2:5]
        self._are_special = outputs[5]

    def _normalize_strings(self, op_type: str, *inputs: Any, **attributes: Any) -> None:
        *self._strings, self._are_special = self.ir.add_op(
            op_type, [*self._strings, self._are_special, *inputs], 4, **attributes
        )


def add_postprocessing(
    ir: StringIR,
    ids: list[LayerPort],
    added_tokens: Sequence[list[int]],
    context_length: int,
    pad_id: int,
    *,
    pads_right: bool,
    has_token_types: bool,
) -> None:
    """Add truncation, the `added_tokens` before and after the text, and padding.

    GenAI matches this node pattern to apply its tokenization options.
    """
    variable = {"variable_id": "truncation"}
    should_truncate = ir.add_standard_op(
        "ReadValue", np.False_, opset=6, variable_type="boolean", variable_shape="", **variable
    )
    ir.add_standard_op("Assign", should_truncate, opset=6, **variable)
    limit = ir.add_standard_op(
        "Select", should_truncate, context_length - sum(map(len, added_tokens)), _MAX_LENGTH, auto_broadcast="numpy"
    )
    ids = ir.add_op("Truncate", [*ids, limit, "right", "longest_first"], 3, m_num_inputs=1)
    prefix, suffix = ([0, len(tokens), tokens] if tokens else [] for tokens in added_tokens)
    parts = [*prefix, *ids, *suffix]
    combined = ir.add_op("CombineSegments", [*parts, [0] * (len(parts) // 3)], 6)
    lengths = ir.add_standard_op("Subtract", combined[1], combined[0], auto_broadcast="numpy")
    max_length = ir.add_standard_op("ReduceMax", lengths, 0, keep_dims=False)

    def pad_to_dense(ragged: list[LayerPort], pad_value: int) -> list[LayerPort]:
        return ir.add_op(
            "RaggedToDense", [*ragged, max_length, pad_value], 2, pad_right=pads_right, m_pad_max_length=False
        )

    tokens, attention_mask = pad_to_dense(combined[:3], pad_id)
    outputs = {INPUT_IDS: tokens, ATTENTION_MASK: ir.add_standard_op("Convert", attention_mask, destination_type="i32")}
    for name, port in (
        outputs | ({TOKEN_TYPE_IDS: pad_to_dense(combined[3:], 0)[0]} if has_token_types else {})
    ).items():
        ir.add_output(name, ir.add_standard_op("Convert", port, destination_type="i64"))


def build_detokenizer(pieces: Sequence[bytes], skipped_ids: Collection[int], strips_leading_space: bool) -> StringIR:
    ir = StringIR("detokenizer")
    ids = ir.add_standard_op("Convert", ir.add_input("token_ids", "i64", 2), destination_type="i32")
    # -1 is there because GenAI cannot load an empty list. GenAI sets the slice's end to toggle skipping.
    skipped = ir.add_standard_op("Slice", [-1, *sorted(skipped_ids)], [0], [_MAX_LENGTH], [1], opset=8)
    *offsets, string_bytes = ir.add_op("VocabDecoder", [ids, *pack_strings(pieces), skipped], 5)
    texts = ir.add_op("UTF8Validate", [*ir.add_op("FuzeRagged", offsets, 2), string_bytes], 3, replace_mode=True)
    if strips_leading_space:
        texts = ir.add_op("RegexNormalization", [*texts, "^ ", ""], 3, global_replace=False)
    ir.add_output("string_output", ir.add_standard_op("StringTensorPack", *texts, opset=15))
    return ir
