"""Whisper's vocabulary: text tokens, then control tokens, then timestamp tokens."""

import re
from collections.abc import Iterable
from functools import cached_property

from op_table.errors import FormatError, InputError
from ov_frontend.audio.languages import LANGUAGE_CODES, LANGUAGE_CODES_BY_NAME
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.text.tokenizers.merging import merge_symbols
from ov_frontend.text.tokenizers.pre_tokenizers import PRE_TOKENIZERS

FRAME_SECONDS = 0.02  # the interval between timestamps, and between encoder positions

_N_TIMESTAMPS = 1501
_ENGLISH_ONLY_SIZE = 51864
_SIZE_WITH_CANTONESE = 51866
# Matches the start of an annotation, such as [MUSIC] or (wind), or of a speaker change. E2 99 begins a musical note.
_ANNOTATION_START = re.compile(rb" ?(?:[\[({<*_]|>>|\xe2\x99|\xef\xbc\x88|\xe3\x80\x90)")


class WhisperVocabulary:
    """A model file stores only the text tokens. The other ids are computed from the vocabulary size."""

    def __init__(self, file: GGUFFile) -> None:
        n_vocab = file.get_metadata("whisper.n_vocab", int)
        self.is_multilingual = n_vocab != _ENGLISH_ONLY_SIZE
        codes = LANGUAGE_CODES if n_vocab >= _SIZE_WITH_CANTONESE else LANGUAGE_CODES[:-1]
        self.first_timestamp_id = n_vocab - _N_TIMESTAMPS
        control_ids = range(self.first_timestamp_id - 6, self.first_timestamp_id)
        self.translate_id, self.transcribe_id, _, self.previous_text_id, self.no_speech_id, self.no_timestamps_id = (
            control_ids
        )
        self.language_ids = dict(zip(codes, range(self.translate_id - len(codes), self.translate_id), strict=True))
        self.start_id = self.language_ids["en"] - 1
        self.end_id = self.start_id - 1
        self._pieces: list[bytes] = file.get_metadata("whisper.tokens", list)[: self.end_id]
        if not 0 < self.end_id == len(self._pieces):
            raise FormatError(f"{file.path}: its {len(self._pieces)} text tokens do not fit a vocabulary of {n_vocab}")
        self.annotation_ids = [token for token, piece in enumerate(self._pieces) if _ANNOTATION_START.match(piece)]

    def get_language_code(self, language: str) -> str:
        """Return the code for `language`, which is a code or an English name."""
        code = LANGUAGE_CODES_BY_NAME.get(name := str(language).lower(), name)
        if code not in self.language_ids:
            raise InputError(f"language {language!r} is not supported; use a code such as en, de or zh")
        if code != "en" and not self.is_multilingual:
            raise InputError(f"the model supports only English, not {language!r}; use a model without .en in its name")
        return code

    def build_task_tokens(self, language: str, translate: bool, timestamps: bool) -> list[int]:
        """Return the language, task and no-timestamps tokens that follow the start token."""
        tokens = [
            self.language_ids[language],
            self.translate_id if translate else self.transcribe_id,
        ] * self.is_multilingual
        return tokens if timestamps else [*tokens, self.no_timestamps_id]

    def encode_text(self, text: str) -> list[int]:
        """Return the BPE token ids of `text`. A token's id is also its merge rank."""
        words = (word.encode(errors="replace").decode("latin-1") for word in PRE_TOKENIZERS["gpt-2"].split_text(text))
        return [self._ids[part] for word in words for part in merge_symbols(word, self._ids, "") if part in self._ids]

    def decode_bytes(self, tokens: Iterable[int]) -> bytes:
        return b"".join(self._pieces[token] for token in tokens if token < self.end_id)

    def decode_text(self, tokens: Iterable[int]) -> str:
        return self.decode_bytes(tokens).decode(errors="replace")

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {piece.decode("latin-1"): token for token, piece in enumerate(self._pieces)}
