"""The `t5` tokenizer model: SentencePiece Unigram, which XLM-RoBERTa also uses."""

import re
import unicodedata
from functools import cached_property

from ov_frontend.formats.token_type import TokenType
from ov_frontend.text.tokenizers.character_map import CharacterMap
from ov_frontend.text.tokenizers.codec import Codec
from ov_frontend.text.tokenizers.viterbi import ViterbiSegmenter
from ov_frontend.text.tokenizers.words import SPACE_MARK, WordCache
from ov_frontend.text.vocabulary import TokenizerVocabulary

DEFAULT_UNKNOWN_ID = 2  # used if the metadata has no unknown token id
_UNKNOWN_PENALTY = 10
_UNKNOWN_SENTINEL = -1  # replaces the unknown token until consecutive ones are collapsed
_FIRST_WORD = re.compile("(?=[^ ])")


class Unigram(Codec):
    eos = 1
    add_eos = True

    def __init__(self, vocabulary: TokenizerVocabulary) -> None:
        super().__init__(vocabulary)
        self._scores = vocabulary.read_scores()
        self._apply_nfc = vocabulary.read_setting("normalizer.nfc", False)
        self._prepend_space = vocabulary.read_setting("add_space_prefix", False)
        self._remove_extra_whitespace = vocabulary.read_setting("remove_extra_whitespaces", False)
        blob = vocabulary.read_blob("precompiled_charsmap")
        self._character_map = CharacterMap(blob, vocabulary.file.path) if blob else None
        self._word_cache = WordCache(self._encode_word)

    def encode_text(self, text: str) -> list[int]:
        ids = self._word_cache.encode_words(self.vocabulary.word_boundary_pattern.split(self._normalize_text(text)))
        if _UNKNOWN_SENTINEL not in ids:
            return ids
        unknown_id = self.vocabulary.get_unknown_id(DEFAULT_UNKNOWN_ID, text)
        collapsed = (
            token
            for token, previous in zip(ids, [None, *ids], strict=False)
            if not token == previous == _UNKNOWN_SENTINEL
        )
        return [unknown_id if token == _UNKNOWN_SENTINEL else token for token in collapsed]

    def _normalize_text(self, text: str) -> str:
        if self._apply_nfc:
            text = unicodedata.normalize("NFC", text)
        if self._character_map:
            text = self._character_map.normalize_text(text)
        if self._remove_extra_whitespace:
            return "".join([SPACE_MARK + word for word in text.split(" ") if word])
        return (_FIRST_WORD.sub(" ", text, 1) if self._prepend_space else text).replace(" ", SPACE_MARK)

    @cached_property
    def _piece_scores(self) -> dict[str, float]:
        """The score of each token that ordinary text can encode to."""
        rows = list(zip(self.vocabulary.tokens, self.vocabulary.types, self._scores, strict=False))
        text_types = {TokenType.NORMAL, TokenType.UNUSED}
        scores = {text: score for text, token_type, score in rows if token_type in text_types}
        return scores | {text: 0.0 for text, token_type, _ in rows if token_type == TokenType.USER_DEFINED}

    @cached_property
    def _segmenter(self) -> ViterbiSegmenter:
        rows = zip(self.vocabulary.types, self._scores, strict=False)
        scores = (score for token_type, score in rows if token_type == TokenType.NORMAL)
        return ViterbiSegmenter(self._piece_scores, min(scores, default=0) - _UNKNOWN_PENALTY)

    def _encode_word(self, word: str) -> list[int]:
        ids = self.vocabulary.ids_by_text
        pieces = self._segmenter.split_text(word)
        return [ids[piece] if piece in self._piece_scores else _UNKNOWN_SENTINEL for piece in pieces]
