"""The `bert` tokenizer model: WordPiece. GGUF marks word starts with `SPACE_MARK`, not continuations with `##`."""

import unicodedata
from functools import cached_property

import regex

from ov_frontend.text.tokenizers.codec import Codec
from ov_frontend.text.tokenizers.words import SPACE_MARK, WordCache, to_lowercase
from ov_frontend.text.vocabulary import TokenizerVocabulary

DEFAULT_UNKNOWN_ID = 100  # used if the metadata has no unknown token id

_SPACE = regex.compile(r"\s")
_INVISIBLE = regex.compile(r"[\p{Cc}\p{Cf}\p{Co}\ufffd]")
_COMBINING_MARK = regex.compile(r"\p{M}")
_ACCENT = regex.compile(r"\p{Mn}")
_IDEOGRAPHS = (
    r"\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002b81f\U0002b920-\U0002ceaf"
    r"\U0002f800-\U0002fa1f"
)
_SINGLE_CHARACTER_WORD = regex.compile(rf"[\p{{P}}$+<=>^`|~{_IDEOGRAPHS}]")


class WordPiece(Codec):
    add_bos = add_eos = clean_spaces = True
    fixed_flags = ("add_bos_token", "add_eos_token", "add_sep_token")

    def __init__(self, vocabulary: TokenizerVocabulary) -> None:
        super().__init__(vocabulary)
        self._normalization_table = NormalizationTable(vocabulary)
        self._word_cache = WordCache(self._encode_word)

    def get_boundary_tokens(self) -> tuple[int | None, int | None]:
        cls_id = self.vocabulary.get_token_id("bos", self.vocabulary.get_token_id("cls", 101))
        return cls_id, self.vocabulary.get_token_id("seperator", 102)  # the GGUF key is misspelled

    def encode_text(self, text: str) -> list[int]:
        return self._word_cache.encode_words(text.translate(self._normalization_table).split())

    @cached_property
    def _max_token_length(self) -> int:
        return max(map(len, self.vocabulary.tokens))

    def _encode_word(self, word: str) -> list[int]:
        """Encode `word` by greedy longest match. If any part has no match, return only the unknown token."""
        ids = self.vocabulary.ids_by_text
        word = SPACE_MARK + word
        if word in ids:
            return [ids[word]]
        word_ids = []
        start = 0
        while start < len(word):
            for end in range(min(len(word), start + self._max_token_length), start, -1):
                if (token := ids.get(word[start:end])) is not None:
                    break
            else:
                return [self.vocabulary.get_unknown_id(DEFAULT_UNKNOWN_ID, word[1:])]
            word_ids.append(token)
            start = end
        return word_ids


class NormalizationTable(dict[int, str]):
    """A lazily populated `str.translate` table that normalizes text and separates its words with spaces."""

    def __init__(self, vocabulary: TokenizerVocabulary) -> None:
        self._lowercase = vocabulary.read_setting("normalizer.lowercase", True)
        self._strip_accents = vocabulary.read_setting("normalizer.strip_accents", self._lowercase)
        # llama.cpp also strips what BERT keeps: a Hangul syllable's trailing jamo, and Indic vowel signs.
        self._use_full_nfd = vocabulary.read_setting("normalizer.nfd", False)

    def __missing__(self, code_point: int) -> str:
        characters = self._remove_accents(chr(code_point)) if self._strip_accents else chr(code_point)
        self[code_point] = "".join(map(self._normalize_character, characters))
        return self[code_point]

    def _remove_accents(self, character: str) -> str:
        decomposed = unicodedata.normalize("NFD", character)
        return _ACCENT.sub("", decomposed) if self._use_full_nfd else _COMBINING_MARK.sub("", decomposed[0])

    def _normalize_character(self, character: str) -> str:
        if _SPACE.match(character):
            return " "
        if _INVISIBLE.match(character):
            return ""
        if _SINGLE_CHARACTER_WORD.match(character):
            return f" {character} "
        return to_lowercase(character) if self._lowercase else character
