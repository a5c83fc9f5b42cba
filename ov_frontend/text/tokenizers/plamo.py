"""The `plamo2` and `plamo3` tokenizer models: Viterbi segmentation with byte fallback."""

import math
import re
from functools import cached_property

from ov_frontend.text.tokenizers.codec import Codec
from ov_frontend.text.tokenizers.viterbi import ViterbiSegmenter
from ov_frontend.text.vocabulary import TokenizerVocabulary

_SCORE_SCALE = 10_000  # scores are multiplied by this and rounded to integers
_UNKNOWN_SCORE = -1000
_TAG = re.compile(r"(<\|plamo:[^|\s]{0,64}\|>)")
_CHARACTER_RUN = re.compile(r"( {2,}|(.)\2{3,})")
_BOUNDARY = "\uee00"


class Plamo2(Codec):
    bos = 1
    eos = 2

    def __init__(self, vocabulary: TokenizerVocabulary) -> None:
        super().__init__(vocabulary)
        self._scores = vocabulary.read_scores()

    def encode_text(self, text: str) -> list[int]:
        ids: list[int] = []
        for segment in self._split_segments(text):
            # PLaMo searches from the end of the text, which determines how ties resolve.
            for piece in reversed(self._segmenter.split_text(segment[::-1])):
                if piece in self._reversed_piece_scores:
                    ids.append(self.vocabulary.ids_by_text[piece[::-1]])
                else:
                    ids += self.vocabulary.encode_byte_tokens(piece)
        return ids

    def decode_token(self, token: int) -> bytes:
        return self.vocabulary.tokens[token].encode()

    def _split_segments(self, text: str) -> list[str]:
        return [text.removeprefix("\ufeff")]

    @cached_property
    def _reversed_piece_scores(self) -> dict[str, float]:
        scores = {}
        for token in self.vocabulary.list_text_token_ids():
            text = self.vocabulary.tokens[token]
            score = self._scores[token]
            if math.isfinite(score) and score > _UNKNOWN_SCORE * min(len(text), 2):
                scores[text[::-1]] = math.copysign(math.floor(abs(score) * _SCORE_SCALE + 0.5), score)
        return scores

    @cached_property
    def _segmenter(self) -> ViterbiSegmenter:
        return ViterbiSegmenter(self._reversed_piece_scores, _UNKNOWN_SCORE * _SCORE_SCALE)


class Plamo3(Plamo2):
    def _split_segments(self, text: str) -> list[str]:
        """Split `text` around each tag and each run of a repeated character. No token crosses these boundaries."""
        segments = []
        for part in _TAG.split(text):
            delimited = _CHARACTER_RUN.sub(rf"{_BOUNDARY}\1{_BOUNDARY}", part)
            segments += delimited.split(_BOUNDARY)
        return segments
