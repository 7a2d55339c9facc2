"""From the texts and pairs of a pooling call to the ids that sentence-transformers would run."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding

from octavo_core.api import checks, limits
from octavo_core.api.call import Chat
from octavo_core.api.pooling import PoolingInput, count_ids
from octavo_core.errors import ContextTooLong, InvalidRequest
from octavo_core.frontend.prompt_tokens import check_size, checked_truncation, need_tokenizer
from octavo_core.frontend.resolve_sampling import context_in_words
from octavo_core.protocol.replica import ModelSpec
from octavo_core.protocol.request import Ints
from octavo_core.text.tokenizer import Tokenizer

# Tokenising takes up to 160 bytes for each byte of text, so one library call gets about this many.
BATCH_BYTES = 1 << 20
_PROBES = ("0123401234", "5678956789")  # a query and a document


class Item(NamedTuple):
    """One input, unchecked."""

    field: str  # such as "documents[3]"
    text: object  # or token ids
    query: str | None = None  # with which a cross-encoder reads it
    prompt: str = ""  # goes before the first text, or to a template as the system message

    @property
    def is_text(self) -> bool:
        return self.query is not None or isinstance(self.text, str)


class Tokens(NamedTuple):
    ids: Ints
    second_segment: int = 0


class PoolingTokenizer:
    """For one call."""

    def __init__(
        self, given: PoolingInput, model_spec: ModelSpec, tokenizer: Tokenizer | None, limited: bool
    ) -> None:
        assert model_spec.pooling
        self._model_spec, self._pooling, self._tokenizer = model_spec, model_spec.pooling, tokenizer
        self._add_special = checks.boolean("add_special_tokens", given.add_special_tokens)
        keep = checked_truncation(given.truncate_prompt_tokens, given.truncation_side)
        most = model_spec.max_model_len
        self._keep = most if keep == -1 else keep and min(keep, most)
        self._cuts_left = given.truncation_side == "left"
        if self._cuts_left and self._pooling.pair_template:
            raise InvalidRequest("truncation_side", 'must be "right": this model has a template')
        self._bytes_left = limits.MAX_POOLING_CHARS if limited else math.inf

    def encode(self, items: Sequence[Item]) -> list[Tokens]:
        for item in items:
            if not item.is_text:  # an id counts as a byte, the least text that makes one
                self._spend(item, count_ids(item.field, item.text))
        encode = self._of_templates if self._pooling.pair_template else self._of_texts
        encoded = encode([item for item in items if item.is_text])
        return [
            self._checked(item, next(encoded) if item.is_text else self._of_ids(item))
            for item in items
        ]

    @cached_property
    def _text_tokenizer(self) -> Tokenizer:
        return need_tokenizer(self._tokenizer, "model")

    def _of_ids(self, item: Item) -> Tokens:
        most, vocab_size = limits.MAX_PROMPT_TOKENS, self._model_spec.vocab_size
        ids = checks.token_ids(item.field, item.text, most, vocab_size)
        return Tokens(ids[-self._keep :] if self._cuts_left and self._keep else ids[: self._keep])

    def _of_texts(self, items: Sequence[Item]) -> Iterator[Tokens]:
        for encoding in self._encodings(items, self._plain, self._add_special):
            ids = np.array(encoding.ids, np.int32)
            kept = self._kept(encoding) if self._keep and len(ids) > self._keep else slice(None)
            is_pair = self._pooling.whole_prompts and encoding.n_sequences > 1
            typed = is_pair and len(ids) > 0 and self._text_tokenizer.gives_token_types
            yield Tokens(ids[kept], int(np.array(encoding.type_ids)[kept].argmax()) if typed else 0)

    def _plain(self, item: Item, text: str) -> tuple[str, ...]:
        return (item.prompt + text,) if item.query is None else (item.prompt + item.query, text)

    def _kept(self, encoding: Encoding) -> np.ndarray:
        """The longer text is cut first, and what the tokenizer adds around them stays."""
        assert self._keep
        owners = np.array([-1 if each is None else each for each in encoding.sequence_ids])
        texts = [np.flatnonzero(owners == number) for number in range(encoding.n_sequences)]
        room = self._room(len(owners) - sum(map(len, texts)), len(texts))
        kept = owners < 0
        for left, places in enumerate(sorted(texts, key=len)):
            count = min(len(places), room // (len(texts) - left))
            kept[places[len(places) - count :] if self._cuts_left else places[:count]] = True
            room -= count
        return kept

    def _room(self, fixed_tokens: int, least: int) -> int:
        assert self._keep
        if self._keep < fixed_tokens + least:
            reason = f"must be at least {fixed_tokens + least}, with the model's own tokens"
            raise InvalidRequest("truncate_prompt_tokens", reason)
        return self._keep - fixed_tokens

    def _of_templates(self, items: Sequence[Item]) -> Iterator[Tokens]:
        """The template's tail survives a cut, since the answer is read at its last token."""
        self._check_template(items[0])
        tails: dict[str, list[int]] = {}  # by prompt, which a template may write there
        for item, ids in zip(items, self._rendered_ids(items), strict=True):
            if self._keep and len(ids) > self._keep:
                tail = tails[item.prompt] = tails.get(item.prompt) or self._template_tail(item)
                ids = ids[: self._room(len(tail), 1)] + tail
            yield Tokens(np.array(ids, np.int32))

    def _check_template(self, item: Item) -> None:
        """One that was written for chats may drop a role, and then every answer would be alike."""
        probe = item._replace(query=None if item.query is None else _PROBES[0])
        [text] = self._render(probe, _PROBES[1])
        if not all(each in text for each in _PROBES[item.query is None :]):
            roles = "user" if item.query is None else "query or document"
            reason = f"its template leaves out a message with the role {roles} (--chat-template)"
            raise InvalidRequest("model", reason)

    def _template_tail(self, item: Item) -> list[int]:
        fillers = [
            item._replace(text=text, query=None if item.query is None else text)
            for text in ("0", "1 2 3 4")
        ]
        short, long = self._rendered_ids(fillers)
        pairs = enumerate(zip(reversed(short), reversed(long), strict=False))
        return short[len(short) - next((at for at, (a, b) in pairs if a != b), 0) :]

    def _rendered_ids(self, items: Sequence[Item]) -> Iterator[list[int]]:
        tokenizer = self._text_tokenizer
        if control := tokenizer.control_tokens:
            texts = (text for (text,), _ in self._checked_texts(items, self._render))
            return (control.encode(tokenizer.encode, text, False) for text in texts)
        return (each.ids for each in self._encodings(items, self._render, False))

    def _render(self, item: Item, text: str) -> tuple[str, ...]:
        tokenizer = self._text_tokenizer
        variables = json.loads(self._model_spec.template_kwargs or "{}")
        turns = {"user": text} if item.query is None else {"query": item.query, "document": text}
        if item.prompt:
            turns, variables["instruction"] = {"system": item.prompt, **turns}, item.prompt
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        opens_reply = bool(variables.get("add_generation_prompt"))
        chat = Chat(messages, template_kwargs=variables, add_generation_prompt=opens_reply)
        control = tokenizer.control_tokens
        with checks.aliased({"messages": item.field}):
            return (tokenizer.template.render(control.mark(chat) if control else chat),)

    def _encodings(
        self,
        items: Sequence[Item],
        compose: Callable[[Item, str], tuple[str, ...]],
        add_special: bool,
    ) -> Iterator[Encoding]:
        batch: list[str | tuple[str, str]] = []
        batch_bytes = 0
        for number, (texts, size) in enumerate(self._checked_texts(items, compose), 1):
            batch.append(texts[0] if len(texts) == 1 else (texts[0], texts[1]))
            if (batch_bytes := batch_bytes + size) >= BATCH_BYTES or number == len(items):
                yield from self._text_tokenizer.encode_batch(batch, add_special)
                batch, batch_bytes = [], 0

    def _checked_texts(
        self, items: Sequence[Item], compose: Callable[[Item, str], tuple[str, ...]]
    ) -> Iterator[tuple[tuple[str, ...], int]]:
        """What is tokenised for each item, and its size. All are checked before any is given."""
        checked = []
        for item in items:
            texts = compose(item, checks.text(item.field, item.text, limits.MAX_PROMPT_CHARS))
            size = sum(len(text.encode()) for text in texts)
            check_size(item.field, size)
            self._spend(item, size)
            checked.append((texts, size))
        lowers = self._pooling.lowercase
        for texts, size in checked:
            yield tuple(map(self._text_tokenizer.lower, texts)) if lowers else texts, size

    def _spend(self, item: Item, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            limit = f"the limit of {limits.MAX_POOLING_CHARS} bytes or token ids"
            reason = f"with it, the call's inputs pass {limit}; send fewer at a time"
            raise InvalidRequest(item.field, reason)

    def _checked(self, item: Item, tokens: Tokens) -> Tokens:
        count, model_spec = len(tokens.ids), self._model_spec
        if not count:
            raise InvalidRequest(item.field, "must have at least one token")
        if count > model_spec.max_model_len:
            its = f"its {count} tokens" + ("" if item.query is None else ", with the query's,")
            context = context_in_words(model_spec)
            advice = "shorten it, or set truncate_prompt_tokens to -1"
            raise ContextTooLong(item.field, f"{its} do not fit {context}; {advice}")
        if tokens.ids.max() >= model_spec.vocab_size:  # a tokenizer may have more than the model
            reason = f"token ids must be from 0 to {model_spec.vocab_size - 1}"
            raise InvalidRequest(item.field, reason)
        return self._without_padding(tokens)

    def _without_padding(self, tokens: Tokens) -> Tokens:
        """A model that pads with its EOS was trained to score at the token before that."""
        if (pad_id := self._pooling.pad_id) is None:
            return tokens
        return Tokens(tokens.ids[: np.flatnonzero(tokens.ids != pad_id).max(initial=0) + 1])
