"""The `rwkv` tokenizer model (RWKV World): greedy longest match over UTF-8 bytes."""

import re
from functools import cached_property

from ov_frontend.text.tokenizers.codec import Codec

_ESCAPE = re.compile(rb"\\(?:x([0-9a-f]{2})|(.))", re.DOTALL)
_ESCAPED_CHARACTERS = {b"t": b"\t", b"n": b"\n", b"r": b"\r"}


class RWKV(Codec):
    fixed_flags = ("add_bos_token", "add_eos_token")

    def encode_text(self, text: str) -> list[int]:
        source = text.encode()
        prefixes = self._prefixes
        ids = []
        start = 0
        while start < len(source):
            token = None
            next_start = start + 1
            for end in range(start + 1, len(source) + 1):
                if (candidate := prefixes.get(source[start:end], -1)) == -1:
                    break
                if candidate is not None:
                    token = candidate
                    next_start = end
            ids.append(self.vocabulary.get_unknown_id(None, text) if token is None else token)
            start = next_start
        return ids

    def decode_token(self, token: int) -> bytes:
        """Return the bytes of `token`, whose text uses the escapes of a Python bytes literal."""
        escaped = self.vocabulary.tokens[token].encode()
        return _ESCAPE.sub(lambda m: bytes([int(m[1], 16)]) if m[1] else _ESCAPED_CHARACTERS.get(m[2], m[2]), escaped)

    @cached_property
    def _prefixes(self) -> dict[bytes, int | None]:
        """Maps each token's bytes to its id, and any other prefix of a token to None."""
        ids = {self.decode_token(token): token for token in self.vocabulary.list_text_token_ids()}
        return dict.fromkeys(piece[:end] for piece in ids for end in range(1, len(piece))) | ids
