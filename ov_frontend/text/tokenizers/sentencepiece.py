"""The `llama` tokenizer model: SentencePiece BPE with byte fallback."""

from functools import cached_property

from ov_frontend.text.tokenizers.codec import Codec
from ov_frontend.text.tokenizers.merging import merge_symbols
from ov_frontend.text.tokenizers.words import SPACE_MARK, WordCache
from ov_frontend.text.vocabulary import TokenizerVocabulary


class SentencePiece(Codec):
    bos = 1
    eos = 2
    add_bos = add_space_prefix = True

    def __init__(self, vocabulary: TokenizerVocabulary) -> None:
        super().__init__(vocabulary)
        self._scores = vocabulary.read_scores()
        self._prefix = SPACE_MARK if vocabulary.read_setting("add_space_prefix", self.add_space_prefix) else ""
        self._word_cache = WordCache(self._encode_word)

    def encode_text(self, text: str) -> list[int]:
        normalized = self._prefix + text.replace(" ", SPACE_MARK)
        return self._word_cache.encode_words(self.vocabulary.word_boundary_pattern.split(normalized))

    @cached_property
    def _ranks(self) -> dict[str, float]:
        return {token: -score for token, score in zip(self.vocabulary.tokens, self._scores, strict=False)}

    def _encode_word(self, word: str) -> list[int]:
        ids = self.vocabulary.ids_by_text
        word_ids = []
        for symbol in merge_symbols(word, self._ranks, ""):
            if symbol in ids:
                word_ids.append(ids[symbol])
            else:
                word_ids += self.vocabulary.encode_byte_tokens(symbol)
        return word_ids
