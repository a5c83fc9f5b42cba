"""Groups a reply's deltas into blocks of one type, which Responses calls items and Messages calls content blocks."""

import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from ov_frontend.api import Reply
from ov_frontend.serve.worker import OutputDelta


@dataclass
class Block:
    type: Literal["reasoning", "text", "tool_call"]
    call_id: str = ""
    name: str = ""
    text: str = ""  # a call's is the JSON of its arguments
    is_valid: bool = True  # False, once it has ended, for a call that turned out malformed


class BlockReader:
    reply: Reply  # set when `iterate_events` has finished

    def __init__(self, deltas: AsyncIterator[OutputDelta]) -> None:
        self._deltas = deltas

    async def iterate_events(self) -> AsyncIterator[tuple[Literal["start", "delta", "end"], Block, str]]:
        """Yield each event with its block and, for a "delta", the text that it appended."""
        block = None
        async for delta in self._deltas:
            for part in delta.parts:
                block_type = "tool_call" if part.type == "arguments" else part.type
                if block is None or (block.type, block.call_id) != (block_type, part.call_id):
                    if block:
                        yield "end", _validate_block(block), ""
                    block = Block(block_type, part.call_id, name=part.text if part.call_id else "")
                    yield "start", block, ""
                if part.type != "tool_call":
                    block.text += part.text
                    yield "delta", block, part.text
            if delta.reply:
                self.reply = delta.reply
        if block:
            yield "end", _validate_block(block), ""


def _validate_block(block: Block) -> Block:
    if block.type == "tool_call":
        try:
            json.loads(block.text)
        except ValueError:
            block.is_valid = False
    return block
