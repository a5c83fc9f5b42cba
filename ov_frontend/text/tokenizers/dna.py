"""The `hybriddna` tokenizer model: byte-level BPE for text, and one token per 6-mer between DNA tags."""

import re
from functools import cached_property

from ov_frontend.text.tokenizers.bpe import ByteLevelBPE, read_pre_tokenizer
from ov_frontend.text.vocabulary import TokenizerVocabulary

_OPEN_TAG = "<dna>"
_CLOSE_TAG = "</dna>"
_OOV_TAG = "<oov>"
_KMER_SUFFIX = "\ue000"  # distinguishes a k-mer token from a text token with the same letters
_KMER_LENGTH = 6
_SECTION = re.compile(
    rf"(?P<before>.*?)(?:{_OPEN_TAG}(?P<bases>.*?)(?P<close>{_CLOSE_TAG}|\Z)|(?P<unmatched_close>{_CLOSE_TAG})|\Z)",
    re.DOTALL,
)
_SPACED_BASES = re.compile(r"(?<![A-Za-z])[ACGT]{1,5}(?:[ \t]+[ACGT]{1,5}){5,}(?![A-Za-z])")
_NUCLEOTIDE_CODES = re.compile("[ACGTRYSWKMBDHVN]{6,}", re.IGNORECASE | re.ASCII)
_MIN_CONFIDENT_LENGTH = 12  # a sequence this long may contain spaces, or up to 20% ambiguous codes
_UPPER_BASES = str.maketrans("acgt", "ACGT")


class HybridDNA(ByteLevelBPE):
    def __init__(self, vocabulary: TokenizerVocabulary) -> None:
        super().__init__(vocabulary, read_pre_tokenizer(vocabulary))
        self._auto_tags = vocabulary.read_setting("dna_auto_tags", False)

    def encode_text(self, text: str) -> list[int]:
        ids = self.vocabulary.ids_by_text
        if not ids.keys() >= {_OPEN_TAG, _CLOSE_TAG, _OOV_TAG}:
            return super().encode_text(text)
        result = []
        for section in _SECTION.finditer(text):
            if section["unmatched_close"]:
                result += [*self._encode_bases(section["before"]), ids[_CLOSE_TAG]]
                continue
            result += self._encode_untagged(section["before"])
            if section["bases"] is not None:
                result += [ids[_OPEN_TAG], *self._encode_bases(section["bases"])]
                result += [ids[_CLOSE_TAG]] * bool(section["close"])
        return result

    def decode_token(self, token: int) -> bytes:
        text = self.vocabulary.tokens[token]
        return text[:-1].rstrip("N").encode() if text.endswith(_KMER_SUFFIX) else super().decode_token(token)

    @cached_property
    def _padding_base(self) -> str:
        return "N" if "A".ljust(_KMER_LENGTH, "N") + _KMER_SUFFIX in self.vocabulary.ids_by_text else "A"

    def _encode_untagged(self, text: str) -> list[int]:
        if not self._auto_tags:
            return super().encode_text(text)
        ids = self.vocabulary.ids_by_text
        text = _SPACED_BASES.sub(_remove_spaces, text)
        result = []
        n_consumed = 0
        for run in _NUCLEOTIDE_CODES.finditer(text):
            n_ambiguous = sum(code not in "ACGT" for code in run[0].upper())
            if not n_ambiguous or len(run[0]) >= max(_MIN_CONFIDENT_LENGTH, 5 * n_ambiguous):
                result += super().encode_text(text[n_consumed : run.start()])
                result += [ids[_OPEN_TAG], *self._encode_bases(run[0]), ids[_CLOSE_TAG]]
                n_consumed = run.end()
        return result + super().encode_text(text[n_consumed:])

    def _encode_bases(self, text: str) -> list[int]:
        ids = self.vocabulary.ids_by_text
        bases = text.strip().translate(_UPPER_BASES)
        kmers = [bases[start : start + _KMER_LENGTH] for start in range(0, len(bases), _KMER_LENGTH)]
        token_texts = ["" if kmer.strip("ACGT") else kmer.ljust(_KMER_LENGTH, self._padding_base) for kmer in kmers]
        return [ids.get(token_text + _KMER_SUFFIX, ids[_OOV_TAG]) for token_text in token_texts]


def _remove_spaces(match: re.Match[str]) -> str:
    bases = "".join(match[0].split())
    return bases if len(bases) >= _MIN_CONFIDENT_LENGTH else match[0]
