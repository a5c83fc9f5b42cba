"""The BPE pre-tokenizers, which split text into words, keyed by the value of `tokenizer.ggml.pre`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

import regex

from ov_frontend.text.tokenizers.words import SPACE_MARK


class TokenEncoding(Enum):
    """The representation of token texts in a vocabulary."""

    BYTES = auto()  # one printable character per byte
    METASPACE = auto()  # literal text, with `SPACE_MARK` for a space
    LITERAL = auto()  # literal text


@dataclass(frozen=True)
class PreTokenizer:
    """Each pattern splits the previous pattern's output into its matches and the gaps between them."""

    patterns: tuple[str, ...]
    ignore_merges: bool = False  # a word that is in the vocabulary skips the merges
    ignore_newline_merges: bool = False  # the same, for a run of newlines only
    add_bos: bool = False  # the default if the metadata has no value
    force_bos: bool = False  # `add_bos` overrides the metadata
    add_sep: bool = False  # the default if the metadata has no value
    clean_spaces: bool = False  # the default if the metadata has no value
    token_encoding: TokenEncoding = TokenEncoding.BYTES
    use_unknown_token: bool = False  # an out-of-vocabulary symbol encodes to the unknown token
    normalizer: Callable[[str], str] = str

    def should_skip_merges(self, is_newline_run: bool) -> bool:
        """Return whether a word that is in the vocabulary is encoded as one token, without merging."""
        return self.ignore_merges or (self.ignore_newline_merges and is_newline_run)

    def split_text(self, text: str) -> list[str]:
        pieces = [self.normalizer(text)]
        for pattern in self._compiled_patterns:
            pieces = [part for piece in pieces for part in pattern.split(piece) if part]
        return pieces

    @cached_property
    def _compiled_patterns(self) -> list[regex.Pattern[str]]:
        # The group makes `split` keep the matches. Version 1 has the set operators `--` and `&&`.
        return [regex.compile(f"({pattern})", regex.VERSION1) for pattern in self.patterns]


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_RIGHT_ALIGNED_DIGITS = r"(?<!\p{N})\p{N}{1,2}(?=(?:\p{N}{3})*+(?!\p{N}))|\p{N}{3}"
# llama.cpp does not split a number's first digit group from the preceding text.
_TEXT_AND_DIGIT_GROUP = rf"\P{{N}}*+(?:{_RIGHT_ALIGNED_DIGITS})|\P{{N}}+"
_GPT2 = rf"'(?:[stmd]|[rv]e|ll)| ?\p{{L}}+| ?\p{{N}}+|{_PUNCTUATION}|\s+(?!\S)"

# llama.cpp distinguishes uppercase from lowercase only in ASCII. Any other letter matches both classes.
_UPPER = r"[\p{L}\p{M}--a-z]"
_LOWER = r"[\p{L}\p{M}--A-Z]"
_CASED_WORD = rf"(?:{_WORD_PREFIX}{_UPPER}*{_LOWER}+|{_WORD_PREFIX}{_UPPER}+{_LOWER}*)"
# For some vocabularies, llama.cpp does not distinguish case at all.
_UNCASED_WORD = rf"{_WORD_PREFIX}[\p{{L}}\p{{M}}]+(?:{_CONTRACTION})?"

# DeepSeek's ranges. In llama.cpp, a character range never matches whitespace.
_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff--\s]+"
_HAN_AND_KANA = r"[\u3040-\u30ff\u4e00-\u9fa5]+"
_ASCII_AND_FULLWIDTH_PUNCTUATION = r"\s?[!-/:-~\u2018-\u201f\u3001\u3002\uff01-\uff0f\uff1a-\uff5e]+"
_BICAMERAL_LETTERS = (
    r"\s?[[\p{Lu}\p{Ll}\p{Lt}\u0295]&&[A-\u0556\u10a0-\u10c5\u13a0-\u13fd\u1c90-\u2cf3\ua640-\ua78e\uab70-\U000104fb"
    r"\U00010c80-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943]]+"
)
_PHRASE = r" ?[^\s()|.,!?\u060c\u06d4\u0964\u2026\u3001\u3002\uff0c]+"
_HAN = r"\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef\U0002f800-\U0002fa1f"
_ASIAN_SCRIPTS = (
    r"[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff"
    r"\u8c48-\ufaff\uff65-\uff9f]+"
)
_YOUTU_SCRIPTS = (
    r"[\u3131-\u318e\uac00-\ud7a3]+|[\u2014\u2018\u2019\u201c\u201d\u2026\u3001-\u303f\ufe30-\ufe4f\uff01\uff0c\uff1a"
    rf"\uff1b]+|[\u3105-\u312f]+|{_HAN_AND_KANA}"
)


def _build_gpt4_pattern(
    number: str, word: str = r"\p{L}+", punctuation: str = rf"{_PUNCTUATION}[\r\n]*", spaces: str = _SPACES
) -> str:
    return f"{_CONTRACTION}|{_WORD_PREFIX}{word}|{number}|{punctuation}|{spaces}"


def _build_gpt4o_pattern(number: str, word: str = _CASED_WORD) -> str:
    return rf"{word}|{number}|{_PUNCTUATION}[\r\n/]*|{_SPACES}"


def _prepend_space_marks(text: str) -> str:
    return regex.sub(f"(?m)^(?=[^\n{SPACE_MARK}])", SPACE_MARK, text)


def _drop_joiners_after_brackets(text: str) -> str:
    return text.replace("[\u200c", "[").replace("<\u200c", "<")


def _normalize_case_and_whitespace(text: str) -> str:
    return regex.sub(r"\s+", " ", "".join(map(str.lower, text)))


_DEFAULT = PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"), clean_spaces=True)
_GPT2_WORDS = PreTokenizer((_GPT2,))
_GPT2_DIGITS = PreTokenizer((_DIGIT, _GPT2))
_GPT4 = PreTokenizer((_build_gpt4_pattern(_THREE_DIGITS),))
_LLAMA3 = replace(_GPT4, ignore_merges=True, add_bos=True)
_QWEN2 = PreTokenizer((_build_gpt4_pattern(_DIGIT),))
_TEKKEN = PreTokenizer((_build_gpt4o_pattern(_DIGIT),), ignore_merges=True, add_bos=True)
_GPT4O = PreTokenizer((_build_gpt4o_pattern(_THREE_DIGITS, f"{_CASED_WORD}(?:{_CONTRACTION})?"),))
_WORDS_AND_SYMBOLS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+"
_DEEPSEEK_V3_WORDS = rf"{_WORDS_AND_SYMBOLS}[\r\n]*|{_SPACES}"
_POWER_OF_TWO_SPACES = "|".join(rf"\s{{{count}}}(?!\S)" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2"))
_LINES = PreTokenizer((r"\n+",), token_encoding=TokenEncoding.METASPACE)

_PRE_TOKENIZERS_BY_NAMES = {
    "default": _DEFAULT,
    "falcon": replace(_DEFAULT, patterns=(r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum": replace(_GPT2_WORDS, clean_spaces=True),
    "jina-es jina-de jina-v2-es jina-v2-de modern-bert": replace(_GPT2_WORDS, clean_spaces=True),
    "roberta-bpe jina-v1-en jina-v2-code": replace(_GPT2_WORDS, clean_spaces=True, add_sep=True),
    "exaone4 trillion granite-docling": _GPT2_WORDS,
    "smollm command-r mellum2": _GPT2_DIGITS,
    "starcoder refact codeshell exaone minerva-7b": replace(_GPT2_DIGITS, clean_spaces=True),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano": replace(_LLAMA3, clean_spaces=True),
    "lfm2": _LLAMA3,
    "dbrx chatglm-bpe": _GPT4,
    "smaug-bpe": replace(_GPT4, clean_spaces=True),
    "glm4 glm5": replace(_GPT4, ignore_merges=True),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _build_gpt4_pattern(r"\p{N}+")), ignore_merges=True),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge hunyuan solar-open grok-2": _QWEN2,
    "bailingmoe bailingmoe2 llada-moe": _QWEN2,
    "stablelm2 megrez": replace(_QWEN2, clean_spaces=True),
    "qwen35": PreTokenizer((_build_gpt4_pattern(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)),
    "seed-coder": PreTokenizer((_build_gpt4_pattern(_DIGIT, punctuation=_PUNCTUATION),)),
    "laguna": PreTokenizer((r"\n+", *_QWEN2.patterns)),
    "ufakzeka": PreTokenizer((_build_gpt4_pattern(_DIGIT).removeprefix(f"{_CONTRACTION}|"),)),
    "k2-horizon": PreTokenizer((r"'\u017f|" + _build_gpt4_pattern(_THREE_DIGITS, r"[\p{L}\p{M}\u200c\u200d]+"),)),
    "tekken pixtral": _TEKKEN,
    "tekken-num3": replace(_TEKKEN, patterns=(_build_gpt4o_pattern(_RIGHT_ALIGNED_DIGITS),)),
    "nemotron-3.5-embed": replace(_TEKKEN, clean_spaces=True, normalizer=_drop_joiners_after_brackets),
    "gpt-4o llama4 kanana2 talkie minimax-m2": _GPT4O,
    "inkling2 granite-embed-multi-97m": replace(_GPT4O, ignore_merges=True),
    "tiny_aya cohere2moe": PreTokenizer((_TEXT_AND_DIGIT_GROUP, _build_gpt4o_pattern(_THREE_DIGITS, _UNCASED_WORD))),
    "youtu": PreTokenizer((_YOUTU_SCRIPTS, _build_gpt4o_pattern(_DIGIT, _UNCASED_WORD)), ignore_merges=True),
    "kimi-k2": PreTokenizer(
        (
            rf"[{_HAN}]+|{_WORD_PREFIX}[\p{{L}}--[{_HAN}]]+(?:{_CONTRACTION})?|{_THREE_DIGITS}|{_PUNCTUATION}[\r\n]*|{_SPACES}",
        )
    ),
    "jais-2": PreTokenizer(
        (_build_gpt4_pattern(_THREE_DIGITS, spaces=rf"\s*[\r\n]+|{_POWER_OF_TWO_SPACES}|\s"),), clean_spaces=True
    ),
    "exaone-moe": PreTokenizer(
        (_build_gpt4_pattern(_DIGIT, r"\p{L}(?:[\p{L}\p{M}]| \p{L})*", rf"{_PUNCTUATION}[\r\n/]?"),), clean_spaces=True
    ),
    "deepseek-llm": PreTokenizer(
        (r"[\r\n]", _BICAMERAL_LETTERS, _ASCII_AND_FULLWIDTH_PUNCTUATION, r"(?<!\s)\s++\Z", _CJK, r"\p{N}+")
    ),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3_WORDS)),
    "afmoe": PreTokenizer((_TEXT_AND_DIGIT_GROUP, _ASIAN_SCRIPTS, _DEEPSEEK_V3_WORDS)),
    "spark2_5": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, rf"{_WORDS_AND_SYMBOLS}|[\r\n]|\s+(?!\S)|\s+", _DIGIT)),
    "flint": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, rf"{_UNCASED_WORD}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}")),
    "chameleon": PreTokenizer(
        (r"<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT, r"[\p{P}$+<=>^`|~]", _GPT2),
        add_bos=True,
    ),
    "superbpe": PreTokenizer((r"\p{N}+", r"(?=(?:[0-9]{3})++(?![0-9]))")),
    "zonos3": PreTokenizer((rf"{_THREE_DIGITS}| ?[^\s\p{{L}}\p{{N}}]{{2,}}[\r\n/]*| +(?!\S)",)),
    "gemma4 granite-embed-multi-311m": replace(_LINES, ignore_newline_merges=True, add_bos=True, force_bos=True),
    "sarvam-moe": _LINES,
    "domyn-small": replace(_LINES, clean_spaces=True),
    "mmbert": PreTokenizer(
        (rf"\n+|{SPACE_MARK}[^\n{SPACE_MARK}]*",),
        ignore_newline_merges=True,
        clean_spaces=True,
        token_encoding=TokenEncoding.METASPACE,
        normalizer=_prepend_space_marks,
    ),
    "whitespace": PreTokenizer((r"\S+",), clean_spaces=True, token_encoding=TokenEncoding.LITERAL),
    "soprano": PreTokenizer(
        (_DIGIT, r"\s+|[\p{L}\p{N}_]+"),
        clean_spaces=True,
        token_encoding=TokenEncoding.LITERAL,
        use_unknown_token=True,
        normalizer=_normalize_case_and_whitespace,
    ),
    "bloom gpt3-finnish": PreTokenizer((_PHRASE,), clean_spaces=True),
    "poro-chat": PreTokenizer((_PHRASE,)),
    "viking": PreTokenizer((_PHRASE, _DIGIT)),
}
PRE_TOKENIZERS = {
    name: pre_tokenizer for names, pre_tokenizer in _PRE_TOKENIZERS_BY_NAMES.items() for name in names.split()
}
