"""Control tokens in a caller's text, which stay text.

Those are the tokens of images, or all of them if a model's files set `sanitize_control_tokens`.
Such a token is wrapped in two private characters before the chat template runs, and is then
encoded as plain text, so that a message cannot forge a turn. The ids are those of transformers.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import tokenizers

from octavo_core.errors import InvalidRequest

_START, _END = "\U000f0000", "\U000f0001"
# As a template writes them if it prints an object, or asks for JSON in ASCII.
_ESCAPED = ((r"\U000f0000", r"\U000f0001"), (r"\udb80\udc00", r"\udb80\udc01"))
_NO_MARKS = dict.fromkeys(map(ord, (_START, _END)))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts that fits."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def unmarked(text: str) -> re.Pattern[str]:
    """Matches a text that begins with a control token, unless a caller wrote that."""
    return re.compile(f"(?<!{_START}){re.escape(text)}")


def without_marks(text: str) -> str:
    return text.translate(_NO_MARKS) if _START in text or _END in text else text


class ControlTokens:
    def __init__(self, tokens: Iterable[str], backend: tokenizers.Tokenizer) -> None:
        self.tokens = frozenset(tokens)
        self._tokens = any_of(self.tokens)
        # A template's string methods can part a pair. A lone mark still cuts the text.
        self._marked = re.compile(f"{_START}({self._tokens.pattern}){_END}|[{_START}{_END}]")
        self._backend = backend

    def mark(self, value: Any) -> Any:
        """A copy of plain data, with the tokens in its strings and its keys marked."""
        if isinstance(value, str):
            return self._tokens.sub(rf"{_START}\g<0>{_END}", without_marks(value))
        if isinstance(value, dict):
            return {self.mark(key): self.mark(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self.mark, value))
        if is_dataclass(value) and not isinstance(value, type):
            marked = {each.name: self.mark(getattr(value, each.name)) for each in fields(value)}
            return replace(value, **marked)
        return value

    def unescape(self, prompt: str) -> str:
        """Gives back their marks to the tokens whose marks the template escaped."""
        for start, end in _ESCAPED:
            if start in prompt:
                escaped = f"{re.escape(start)}({self._tokens.pattern}){re.escape(end)}"
                prompt = re.sub(escaped, rf"{_START}\1{_END}", prompt)
        return prompt

    def encode(
        self, encode: Callable[[str, bool], list[int]], prompt: str, add_special_tokens: bool
    ) -> list[int]:
        """`encode` is the tokenizer's own, for the text between the marked tokens."""
        first, *rest = self._marked.split(prompt)  # text, token, text, ...
        ids, line_break = encode(first, add_special_tokens), encode("\n", False)

        def continued(text: str, encoder: Callable[[str], list[int]]) -> list[int]:
            # Sentencepiece would put a space before a text that it takes for a beginning.
            found = encoder("\n" + text)
            is_apart = found[: len(line_break)] == line_break
            return found[len(line_break) :] if is_apart else encoder(text)

        for token, text in zip(rest[::2], rest[1::2], strict=True):
            if token:
                ids += (spelled := continued(token, self._spell))
                if self._backend.token_to_id(token) in spelled:
                    raise InvalidRequest("messages", f"{token} cannot be encoded as plain text")
            if text:
                ids += continued(text, lambda each: encode(each, False))
        return ids

    def _spell(self, text: str) -> list[int]:
        """The tokenizer's pipeline, without the step that finds added tokens."""
        backend = self._backend
        text = backend.normalizer.normalize_str(text) if backend.normalizer else text
        splitter = backend.pre_tokenizer
        words = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
        return [token.id for word in words for token in backend.model.tokenize(word)]
