"""Converts a GBNF grammar to llguidance's Lark syntax.

llguidance's parser is used without its converter, whose output accepts a different language for common grammars.
"""

import json
import re
from typing import Any

from llguidance import gbnf_to_lark as syntax

_ESCAPED_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t"}


def convert_gbnf_to_lark(grammar: str) -> str:
    """Raise ValueError if `grammar` is invalid.

    llguidance's lexer takes the longest match and never backtracks, but GBNF has no lexer. So a grammar without
    recursion becomes a single terminal, and in any other grammar each terminal is one character.
    """
    try:
        rules = syntax.GrammarParser().parse(grammar.removeprefix("\ufeff") + "\n")
    except syntax.GbnfToLarkError as error:
        raise ValueError(error) from None
    references = {name: _list_references(rule) for name, rule in rules.items()}
    if undefined := {"root"}.union(*references.values()) - rules.keys():
        raise ValueError(f"the rule {min(undefined)!r} is not defined")
    terminals: set[str] = set()
    while new_terminals := {name for name in rules.keys() - terminals if references[name] <= terminals}:
        terminals |= new_terminals
    names = [name for name in rules if name in terminals or "root" not in terminals]
    symbols = {name: f"{'T' if 'root' in terminals else 'r'}{index}" for index, name in enumerate(names)}
    lines = [f"{symbols[name]}: {_format_node(rules[name].alternatives, symbols)}" for name in names]
    return "\n".join([f"start: {symbols['root']}", *lines])


def _list_references(node: Any) -> set[str]:
    return {node.name} if isinstance(node, syntax.RuleRefNode) else set().union(*map(_list_references, node.children()))


def _format_node(node: Any, symbols: dict[str, str]) -> str:
    parts = [_format_node(child, symbols) for child in node.children()]
    match node:
        case syntax.RuleRefNode():
            return symbols[node.name]
        case syntax.LiteralNode():
            text = re.sub(r"\\(x..|u....|.)", _decode_escape, node.value)
            parts = [json.dumps(character, ensure_ascii=False) for character in text]
        case syntax.RegexNode(rx="."):
            return "/(?s:.)/"
        case syntax.RegexNode():  # in a regex's character class, `&&` and `~~` are set operators
            return "/" + re.sub(r"[&~\n]", lambda match: f"\\x{ord(match[0]):02x}", node.rx) + "/"
        case syntax.RepetitionNode():
            return f"({parts[0]}){{{node.min_times},{'' if node.max_times is None else node.max_times}}}"
        case syntax.AlternativeNode():
            return f"({' | '.join(parts)})"
    return " ".join(parts) or '""'


def _decode_escape(match: re.Match[str]) -> str:
    code = match[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED_CHARACTERS.get(code, code)
