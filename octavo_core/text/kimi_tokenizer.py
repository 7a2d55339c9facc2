"""The tokenizer of Moonshot's Kimi and Moonlight, without the code in their repositories.

They publish `tiktoken.model`, which ranks byte strings, and leave the rest to a Python class. That
class adds two things: the pattern by which text is cut into words, and special tokens after the
last rank. With those, transformers' converter makes an ordinary BPE pipeline of the ranks.
"""

import base64
import json
import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from octavo_core.text.saved_files import read_text

RANKS_FILE = "tiktoken.model"
_CLASS = re.compile(r"tokenization_(kimi|moonshot)\.TikTokenTokenizer")
_RESERVED = 256  # ids after the ranks, of which tokenizer_config.json names some
# The keys of tokenizer_config.json that mean here what they do for any tokenizer.
_SETTINGS = (
    "chat_template",
    "chat_control_tokens",
    "sanitize_control_tokens",
    "split_special_tokens",
    "response_template",
    "model_max_length",
)

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    r"[\p{Han}]+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
PATTERN = "|".join(_WORDS)


def is_kimi(folder: Path) -> bool:
    """Other models' ranks go with other patterns, so the config must name Moonshot's class."""
    config = folder / "tokenizer_config.json"
    present = (folder / RANKS_FILE).is_file() and config.is_file()
    return present and bool(_CLASS.search(read_text(config)))


def load_kimi(folder: Path) -> Any:
    """As a tokenizer of transformers."""
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    converter = TikTokenConverter(str(folder / RANKS_FILE), PATTERN)
    converter.load_tiktoken_bpe = _read_ranks  # or it would need the tiktoken package
    backend = converter.converted()
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    named = {int(key): each for key, each in config.get("added_tokens_decoder", {}).items()}
    first = backend.get_vocab_size()
    for token_id in range(first, first + _RESERVED):
        token = named.get(token_id, {"content": f"<|reserved_token_{token_id}|>"})
        special = token.get("special", True)
        backend.add_tokens([AddedToken(token["content"], normalized=False, special=special)])
    for token_id, token in named.items():
        if backend.token_to_id(token["content"]) != token_id:
            raise ValueError(f"{RANKS_FILE} leaves no room for {token['content']} as {token_id}")
    if (file := folder / "chat_template.jinja").is_file():
        config["chat_template"] = file.read_text("utf-8")
    roles = {"bos_token": "[BOS]", "eos_token": "[EOS]", "unk_token": None, "pad_token": None}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **{key: config[key] for key in _SETTINGS if key in config},
        **{role: _spelling(config.get(role, default)) for role, default in roles.items()},
    )


def _spelling(token: str | dict[str, str] | None) -> str | None:
    return token["content"] if isinstance(token, dict) else token


def _read_ranks(path: str) -> dict[bytes, int]:
    """A line is a token in base64, and its rank."""
    pairs = (line.split() for line in Path(path).read_bytes().splitlines() if line)
    ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
    if sorted(ranks.values()) != list(range(max(len(ranks), 256))):
        raise ValueError(f"{RANKS_FILE} must rank at least 256 tokens, each once and from 0 up")
    return ranks
