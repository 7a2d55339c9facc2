"""The placeholders that a template has written for images, told from a caller's own text."""

import re
from functools import lru_cache

from octavo_core.protocol.images import ImageSpec
from octavo_core.text.control_tokens import any_of, unmarked
from octavo_core.text.tokenizer import Tokenizer


class Placeholders:
    def __init__(self, spec: ImageSpec, tokenizer: Tokenizer) -> None:
        self.text = spec.placeholder
        self.token = tokenizer.token_text(spec.token_id)
        self.pattern = unmarked(self.text)
        ids = tokenizer.added_ids.intersection(tokenizer.encode(self.text, False))
        reserved = {self.token, *map(tokenizer.token_text, ids)}
        self.reserved = any_of(reserved)
        # These keep the reserved tokens in a caller's text from being read as an image.
        self.control_tokens = tokenizer.control_tokens_with(reserved)
        self._stray: re.Pattern[str] = unmarked(self.token)

    def are_exactly(self, count: int, prompt: str) -> bool:
        """Whether a prompt has this many, and no image token outside them."""
        rest, found = self.pattern.subn(" ", prompt)
        return found == count and not self._stray.search(rest)


placeholders_of = lru_cache(maxsize=16)(Placeholders)
