"""A model's tokenizer, and the bundle in which it travels from a worker to the routers.

The worker lets transformers work out what the model's files mean and keeps the outcome: one line
of settings, then the definition of a `tokenizers` pipeline. A router rebuilds the tokenizer from
that alone, so it gets transformers' ids without importing it, or the torch that it brings.
"""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from octavo_core.api.private_cache import has_owner
from octavo_core.errors import StartupError
from octavo_core.text.control_tokens import ControlTokens, any_of
from octavo_core.text.kimi_tokenizer import is_kimi, load_kimi
from octavo_core.text.saved_files import in_plain_utf8
from octavo_core.text.template import ChatTemplate, read_override
from octavo_core.text.vocabulary import token_bytes

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


def bundle_tokenizer(
    folder: str | Path, chat_template: str | None = None, for_encoder: bool = False
) -> bytes:
    """Pack the tokenizer in a model's folder; empty if it has none. Equal files, equal bytes."""
    folder = Path(folder)
    if not (any((folder / name).is_file() for name in VOCABULARY_FILES) or is_kimi(folder)):
        if chat_template is not None:
            raise StartupError("--chat-template needs a tokenizer, and this model has none.")
        return b""
    loaded = load_with_transformers(folder)
    backend = loaded.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    templates = _templates(loaded.chat_template or {}, chat_template)
    settings = {
        "templates": templates,
        "special_tokens": {
            name: token
            for name, token in loaded.special_tokens_map.items()
            if isinstance(token, str)
        },
        "split_special_tokens": bool(loaded.split_special_tokens),
        "tokenizer_class": type(loaded).__name__,
    }
    # Only if they are set, since the bundle is part of a model's identity.
    if response_template := getattr(loaded, "response_template", None):
        settings["response_template"] = response_template
    if getattr(loaded, "sanitize_control_tokens", False):
        settings["control_tokens"] = _control_tokens(loaded, templates.values())
    if for_encoder and "token_type_ids" not in loaded.model_input_names:
        settings["token_types"] = False
    return f"{json.dumps(settings, sort_keys=True)}\n{backend.to_str()}".encode()


def _templates(own: str | dict[str, str], override: str | None) -> dict[str, str]:
    """`override` is --chat-template, which may be the name of one of the model's own."""
    named = {"default": own} if isinstance(own, str) else own
    return (
        named if override is None else {"default": named.get(override) or read_override(override)}
    )


def _control_tokens(loaded: Any, templates: Iterable[str]) -> list[str]:
    """By transformers' rule: the special tokens, and the added ones that the model lists or that
    its template spells."""
    listed = loaded.chat_control_tokens
    known = "\0".join(templates) if listed is None else listed
    return sorted(
        token.content
        for token in loaded.added_tokens_decoder.values()
        if token.special or (token.content in known and not token.content.isspace())
    )


def load_with_transformers(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        with in_plain_utf8(folder) as plain:
            if (plain / "tekken.json").is_file() and not any(plain.glob("tokenizer*.json")):
                loaded = _load_tekken(plain / "tekken.json")
            elif is_kimi(plain):
                loaded = load_kimi(plain)
            else:
                loaded = AutoTokenizer.from_pretrained(
                    plain, trust_remote_code=False, local_files_only=True
                )
        # A multimodal model may keep its template where only its processor looks.
        if (legacy := folder / "chat_template.json").is_file():
            source = json.loads(legacy.read_bytes())["chat_template"]
            loaded.chat_template = _with_processors(loaded.chat_template, source)
    except Exception as error:  # every kind of damaged file has an exception of its own
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise StartupError(f"The tokenizer in {folder} cannot be loaded: {cause}.") from error
    if not hasattr(loaded, "backend_tokenizer"):
        raise StartupError(f"The tokenizer in {folder} is unsupported; it needs a tokenizer.json.")
    return loaded


def _with_processors(own: str | dict[str, str] | None, source: str) -> str | dict[str, str]:
    if not own or own == source:
        return source
    return ({"default": own} if isinstance(own, str) else own) | {"processor": source}


def _load_tekken(file: Path) -> Any:
    """Mistral's own format, in which AutoTokenizer finds no BOS or EOS."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    loaded = convert_tekken_tokenizer(str(file))
    loaded.add_bos_token = True
    return loaded


class Tokenizer:
    """Text to ids and back. It never changes once built, so threads may share it."""

    def __init__(self, bundle: bytes) -> None:
        header, _, definition = bundle.partition(b"\n")
        settings = json.loads(header)
        self._backend = tokenizers.Tokenizer.from_buffer(definition)
        self._backend.encode_special_tokens = settings["split_special_tokens"]
        self._bytes = token_bytes(self._backend)
        added = self._backend.get_added_tokens_decoder()

        self.vocab_size = len(self._bytes)  # the model's may be padded beyond it
        self.added_ids = frozenset(added)
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        self.special_tokens: dict[str, str] = settings["special_tokens"]  # by role: "bos_token"
        self.template = ChatTemplate(settings["templates"], self.special_tokens)
        eos_id = self.token_id(self.special_tokens.get("eos_token", ""))
        self.eos_ids = () if eos_id is None else (eos_id,)
        self.around_text = _around_text(self._backend)  # the ids added before a text, and after
        self.class_name: str | None = settings.get("tokenizer_class")
        self.response_template: dict[str, Any] | None = settings.get("response_template")
        # The library may number a pair's texts though transformers keeps that from the model.
        self.gives_token_types: bool = settings.get("token_types", True)
        control = settings.get("control_tokens")
        self.control_tokens = None if control is None else ControlTokens(control, self._backend)
        self._special_pattern = any_of(added[i].content for i in self.special_ids)
        self._caches_words = hasattr(self._backend.model, "_resize_cache")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Of the library's calls, only those for a batch release the GIL.
        [encoding] = self.encode_batch([text], add_special_tokens)
        ids: list[int] = encoding.ids
        # Text that has been through a chat template brings its own BOS, and two harm the model.
        bos = self.special_tokens.get("bos_token")
        if bos and text.startswith(bos) and encoding.special_tokens_mask[0] and len(ids) > 1:
            return ids[1:] if ids[0] == ids[1] else ids
        return ids

    def encode_batch(
        self, texts: Sequence[str | tuple[str, str]], add_special_tokens: bool = True
    ) -> list[tokenizers.Encoding]:
        """Texts or pairs of them, with no offsets."""
        if self._caches_words and has_owner():
            self._stop_caching_words()
        return list(self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens))

    def lower(self, text: str) -> str:
        """As the library's normaliser: it spares special tokens, and knows no final sigma."""
        pieces = re.split(f"({self._special_pattern.pattern})", text)
        pieces[::2] = [piece.replace("\u03a3", "\u03c3").lower() for piece in pieces[::2]]
        return "".join(pieces)

    def control_tokens_with(self, more: Iterable[str]) -> ControlTokens:
        own = self.control_tokens.tokens if self.control_tokens else ()
        return ControlTokens({*own, *more}, self._backend)

    def _stop_caching_words(self) -> None:
        """The library has one cache for all callers, and a word in it takes half the time."""
        self._backend.model._resize_cache(0)
        self._caches_words = False

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """The text of a whole sequence. `Detokenizer` is for the continuation of one."""
        [text] = self._backend.decode_batch([list(ids)], skip_special_tokens=skip_special_tokens)
        return str(text)

    def token_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it, such as "<think>"."""
        found: int | None = self._backend.token_to_id(token)
        return found

    def special_ids_in(self, text: str) -> list[int | None]:
        """The ids of the special tokens that a text spells out."""
        return list(map(self.token_id, self._special_pattern.findall(text)))

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text. It may be part of a character; padding adds nothing."""
        return self._bytes[token_id] if token_id < self.vocab_size else b""

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def definition(self) -> str:
        """The pipeline in the form of a tokenizer.json."""
        return str(self._backend.to_str())


def _around_text(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    encoding = backend.encode("a")
    own = [at for at, added in enumerate(encoding.special_tokens_mask) if not added]
    return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else ([], [])


def all_eos_ids(
    named: Iterable[int], tokenizer: Tokenizer | None, vocab_size: int
) -> tuple[int, ...]:
    """The EOS ids that a model's files name, and its tokenizer's, as far as they have a logit."""
    ids = {*named, *(tokenizer.eos_ids if tokenizer else ())}
    return tuple(sorted(each for each in ids if 0 <= each < vocab_size))
