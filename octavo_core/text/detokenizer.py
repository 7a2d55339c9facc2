"""Turns a request's output into text, any number of tokens at a time."""

from codecs import utf_8_decode
from collections.abc import Iterable, Set
from itertools import filterfalse

from octavo_core.text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of a character until it is complete.

    The output continues a prompt, so a space that leads its first token is kept. However the
    tokens are batched, the pieces add up to the output's bytes read as UTF-8, with U+FFFD for
    whatever is not valid.
    """

    def __init__(self, tokenizer: Tokenizer, skipped_ids: Set[int]) -> None:
        self._bytes_of = tokenizer.token_bytes
        self._is_skipped = skipped_ids.__contains__
        self._held = b""

    def feed(self, token_ids: Iterable[int]) -> str:
        data = self._held + b"".join(map(self._bytes_of, filterfalse(self._is_skipped, token_ids)))
        text, used = utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")
