"""Identifies special and end-of-generation tokens, and locates special tokens in a text.

Converters often assign wrong token types, so llama.cpp also matches well-known token texts. The same rules apply here.
"""

from dataclasses import dataclass

from ov_frontend.formats.token_type import TokenType
from ov_frontend.text.vocabulary import TokenizerVocabulary

_END_TEXTS = (
    *("</s>", "<eos>", "<EOT>", "_<EOT>", "[EOS]", "[EOT]", "[e~[", "<end_of_turn>", "<end_of_utterance>", "<turn|>"),
    *("<|call|>", "<|calls|>", "<|end|>", "<|end_of_text|>", "<|endoftext|>", "<|eom_id|>", "<|eot|>", "<|eot_id|>"),
    *("<|flush|>", "<|ifm|im_end|>", "<|im_end|>", "<|return|>", "<|tool_response>", "<｜end▁of▁sentence｜>"),
)
_EXTRA_END_TEXTS = {"flint": ("<|user|>", "<|observation|>")}  # by pre-tokenizer
# Fill-in-the-middle tokens, looked up by text if the file has no token id for the role.
_INFILL_TEXTS = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|> "
    "<|plamo:fim_prefix|>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|> "
    "<|plamo:fim_suffix|>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|> "
    "<|plamo:fim_middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|> <|plamo:file_separator|>",
}
_LEGACY_ROLE_NAMES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_END_ROLES = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# These delimit the messages of a GPT-OSS reply, so they must be visible to its parser.
_DELIMITER_TEXTS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
# The pre-tokenizers and architectures whose `<mask>` absorbs the preceding whitespace.
_MASK_LSTRIP_MODELS = {"jina-v2-de", "jina-v2-es", "jina-v2-code", "mmbert", "nomic-bert-moe", "jina-bert-v3"}
ASCII_SPACE = " \t\n\v\f\r"

type _Fragment = tuple[int, int] | int  # a (start, end) range of the text, or a special token's id


@dataclass(frozen=True)
class SpecialToken:
    id: int
    text: str
    is_control: bool  # parsed from text only if `parse_controls` is set
    is_structural: bool  # parsed from a chat template's text, but never from a message
    lstrip: bool  # absorbs the preceding whitespace
    rstrip: bool  # absorbs the following whitespace


class SpecialTokens:
    def __init__(self, vocabulary: TokenizerVocabulary, eos: int | None) -> None:
        ids = vocabulary.ids_by_text
        special_types = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED}
        special_type_ids = {
            token
            for token, token_type in zip(range(len(vocabulary.tokens)), vocabulary.types, strict=False)
            if token_type in special_types
        }
        controls = {token for token in special_type_ids if vocabulary.types[token] != TokenType.USER_DEFINED}

        ids_by_role = {role: vocabulary.get_token_id(role) for role in ("eot", "eom")}
        for role, texts in _INFILL_TEXTS.items():
            ids_by_role[role] = vocabulary.get_token_id(
                _LEGACY_ROLE_NAMES.get(role, role), vocabulary.get_token_id(role)
            )
            if ids_by_role[role] is None and (matches := [ids[text] for text in texts.split() if text in ids]):
                ids_by_role[role] = matches[0]
                controls.add(matches[0])

        pre_tokenizer = vocabulary.read_setting("pre", "")
        end_ids = {ids[text] for text in (*_END_TEXTS, *_EXTRA_END_TEXTS.get(pre_tokenizer, ())) if text in ids}
        controls |= end_ids
        end_ids |= {token for token in (eos, *map(ids_by_role.get, _END_ROLES)) if token is not None}
        delimiter_ids = {ids[text] for text in _DELIMITER_TEXTS if text in ids}
        if "<|end|>" in ids and ids.keys() & {"<|call|>", "<|calls|>"} and ids.keys() & {"<|return|>", "<|flush|>"}:
            delimiter_ids.add(ids["<|end|>"])  # it ends one message of the reply, not the generation
            end_ids.remove(ids["<|end|>"])
        if "</s>" in ids and ids.keys() & {"<|tool_response>", "<|plamo:eos|>", '<rfl:parameter name="'}:
            for id_set in (special_type_ids, controls, end_ids):
                id_set.discard(ids["</s>"])  # in these vocabularies it is the HTML tag

        self.end_ids = frozenset(end_ids)
        self.control_ids = frozenset(controls - delimiter_ids)
        self.ids = frozenset(special_type_ids | controls | delimiter_ids)
        model_name = vocabulary.file.get_metadata("general.name", str, "").lower()
        is_phi3 = "phi-3" in model_name or "phi3" in model_name
        architecture = vocabulary.file.get_metadata("general.architecture", str, "")
        lstrip_text = (
            "<mask>"
            if {pre_tokenizer, architecture} & _MASK_LSTRIP_MODELS
            else "modern-bert" in model_name and "[MASK]"
        )
        special_tokens = [
            SpecialToken(
                token,
                text,
                is_control=token in self.control_ids,
                is_structural=token in controls or token in delimiter_ids,
                lstrip=text == lstrip_text,
                rstrip=is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token in sorted(self.ids)
            if (text := vocabulary.tokens[token])
        ]
        self.by_descending_length = sorted(special_tokens, key=lambda special: -len(special.text.encode()))
        self.structural_texts = [special.text for special in special_tokens if special.is_structural]

    def split_text(self, text: str, parse_controls: bool, masked_text: str | None = None) -> list[str | int]:
        """Split `text` into special token ids and the text between them. If two tokens overlap, the longer matches.

        `masked_text` is `text` with some characters replaced. Structural tokens are matched against it instead.
        """
        parts: list[_Fragment] = [(0, len(text))]
        for special in self.by_descending_length:
            if (parse_controls or not special.is_control) and special.text in text:
                search_text = masked_text if special.is_structural and masked_text is not None else text
                parts = _split_at_token(parts, special, search_text)
        return [part if isinstance(part, int) else text[part[0] : part[1]] for part in parts if _is_nonempty(part)]


def _is_nonempty(part: _Fragment) -> bool:
    return isinstance(part, int) or part[0] < part[1]


def _split_at_token(parts: list[_Fragment], special: SpecialToken, text: str) -> list[_Fragment]:
    """Split each range in `parts` at every occurrence of `special` in `text`."""
    fragments: list[_Fragment] = []
    for part in parts:
        if isinstance(part, int):
            fragments.append(part)
            continue
        start, end = part
        while (match_start := text.find(special.text, start, end)) >= 0:
            prefix = text[start:match_start].rstrip(ASCII_SPACE if special.lstrip else "")
            fragments += (start, start + len(prefix)), special.id
            start = match_start + len(special.text)
            while special.rstrip and start < end and text[start] in ASCII_SPACE:
                start += 1
        fragments.append((start, end))
    return fragments
