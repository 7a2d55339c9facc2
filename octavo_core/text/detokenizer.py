"""Turns a request's output into text, a token at a time."""

from codecs import utf_8_decode
from collections.abc import Set

from octavo_core.text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of a character until it is complete.

    The output continues a prompt, so a space that leads its first token is kept. The pieces add
    up to the output's bytes read as UTF-8, with U+FFFD for whatever is not valid.
    """

    def __init__(self, tokenizer: Tokenizer, skipped_ids: Set[int]) -> None:
        self._tokenizer = tokenizer
        self._skipped_ids = skipped_ids
        self._held = b""

    def feed(self, token_id: int) -> str:
        if token_id in self._skipped_ids:
            return ""
        data = self._held + self._tokenizer.token_bytes(token_id)
        text, used = utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")
