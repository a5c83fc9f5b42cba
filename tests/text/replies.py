"""Parses reply texts with a byte-level vocabulary."""

import json
import re

from gguf import TokenType

from ov_frontend.text.chat.replies.parser import ChatReplyParser
from ov_frontend.text.chat.replies.reply_format import ReplyFormat, ReplyStart
from ov_frontend.text.stream import TextStream
from ov_frontend.text.tokenizer import Tokenizer
from tests.text.vocabularies import make_bpe_file

STRING = {"type": "string"}
PROPERTIES = {"key": STRING, "n": {"type": "integer"}, "row": {"type": "object"}}
SCHEMAS = {name: {"type": "object", "properties": PROPERTIES} for name in ("find", "set-row")}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
_CONTROL_TOKEN = re.compile(r'<\|[\w:"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|\]<\]minimax\[>\[')


def create_tokenizer(text=""):
    """Return a tokenizer whose control tokens are those tags in `text` that real vocabularies have as such."""
    return Tokenizer(make_bpe_file(dict.fromkeys(_CONTROL_TOKEN.findall(text), TokenType.CONTROL)))


class _WholeStream(TextStream):
    """Returns all of its text at the end."""

    text = ""

    def push_token(self, token):
        self.text += super().push_token(token)
        return ""

    def flush_text(self):
        return self.text + super().flush_text()


def run_parser(reply_format, tokenizer, token_ids, start, schemas, stream_class=TextStream):
    stream = stream_class(tokenizer, continues_prompt=True, tags=reply_format.tokens.placeholders)
    parser = ChatReplyParser(stream, reply_format, start, schemas)
    for token_id in token_ids:
        parser.push_token(token_id)
    parser.finish_reply()
    return parser


def parse_reply(source, text, start=ReplyStart.TURN, schemas=SCHEMAS, tokenizer=None, has_default_tools=False):
    """Return (reasoning, text, [(name, arguments)]), which must not depend on token boundaries or on streaming."""
    tokenizer = tokenizer or create_tokenizer(source + text)
    reply_format = ReplyFormat(source, tokenizer, has_default_tools)
    token_ids = tokenizer.tokenize(text, add_special=False, parse_special=True) if isinstance(text, str) else text
    results = []
    for stream_class in (TextStream, _WholeStream):
        parser = run_parser(reply_format, tokenizer, token_ids, start, schemas, stream_class)
        for call in parser.tool_calls:
            name, *fragments = (delta.text for delta in parser.deltas if delta.call_id == call.id)
            assert (name, json.loads("".join(fragments))) == (call.name, call.arguments)
        calls = [(call.name, call.arguments) for call in parser.tool_calls]
        results.append((parser.join_deltas("reasoning"), parser.join_deltas("text"), calls))
    assert results[0] == results[1]
    return results[0]
