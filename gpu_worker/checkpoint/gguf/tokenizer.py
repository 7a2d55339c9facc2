"""Rebuilds the tokenizer that a GGUF file was converted from.

The file has its tokens, their kinds, and either merges or scores. How text is cut into words
before merging it gives only by a name, which `PRE_TOKENIZERS` spells out.
"""

import json
import re
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, processors
from tokenizers import pre_tokenizers as pre
from tokenizers.models import BPE

from gpu_worker.checkpoint.gguf.file import GGUFFile
from octavo_core.errors import StartupError

SPACE = "▁"  # as SentencePiece spells it
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file names one EOS, where generation_config.json had several. These end a reply too.
_ENDINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
)
# The converter lists these as text if only SentencePiece's own file names them, as Gemma's may.
_MARKER = re.compile(r"<\|\w+\|>|<(start|end)_of_turn>")
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(digits: int, letter: str = r"\p{L}") -> str:
    """GPT-4's rule, for numbers in runs of so many digits."""
    signs = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return rf"{_CONTRACTION}|{_LEAD}[{letter}]+|\p{{N}}{{1,{digits}}}|{signs}|{_SPACES}"


def _cased_words(digits: int, ending: str = "") -> str:
    """GPT-4o's, which also cuts before a capital."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class PreTokenizer(NamedTuple):
    pattern: str | None = None  # None is GPT-2's
    lone_digits: bool = False  # are cut out first
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges
    nfc: bool = False
    bos: bool = False  # these two hold unless the file says otherwise


PRE_TOKENIZERS = {
    name: rule
    for names, rule in {
        "llama-bpe llama3 llama-v3": PreTokenizer(_words(3), whole_words=True, bos=True),
        "dbrx smaug-bpe": PreTokenizer(_words(3)),
        "qwen2 deepseek-r1-qwen": PreTokenizer(_words(1), nfc=True),
        "qwen35": PreTokenizer(_words(1, r"\p{L}\p{M}"), nfc=True),
        "tekken pixtral": PreTokenizer(_cased_words(1), whole_words=True, bos=True),
        "gpt-4o": PreTokenizer(_cased_words(3, f"{_CONTRACTION}?")),
        "smollm starcoder refact": PreTokenizer(lone_digits=True),
        "gpt-2 granite-docling": PreTokenizer(),
    }.items()
    for name in names.split()
}


class _Vocabulary(NamedTuple):
    tokens: list[str]
    kinds: list[int]

    @property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens)}


def tokenizer_files(file: GGUFFile) -> dict[str, str]:
    """By name, as transformers would save them. There are none if the file has no tokenizer."""
    if (model := file.get("tokenizer.ggml.model", "none")) in ("none", "no_vocab"):
        return {}
    if model not in ("gpt2", "llama", "gemma4"):
        raise _unknown(file, f"a tokenizer of the kind {model!r}")
    try:
        vocabulary = _vocabulary(file)
        backend, bos = (_byte_level if model == "gpt2" else _sentencepiece)(file, vocabulary)
        _add_tokens(file, vocabulary, backend)
        roles = _roles(file, vocabulary)
        backend.post_processor = _around_text(file, roles, backend, bos)
    except StartupError:
        raise
    except Exception as error:  # the library's own have no class
        raise StartupError(f"The tokenizer in {file.path} is damaged ({error}).") from error
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", **roles}
    if templates := _templates(file):
        settings["chat_template"] = templates
    return {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(settings)}


def ending_ids(file: GGUFFile) -> list[int]:
    """The tokens that end a reply."""
    named = [file.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")]
    tokens = file.get("tokenizer.ggml.tokens", [])
    found = {token: index for index, token in enumerate(tokens) if token in _ENDINGS}
    ids = {*found.values(), *(each for each in named if isinstance(each, int))}
    # In gpt-oss's format this one ends a message, and the reply goes on.
    return sorted(ids - {found.get("<|end|>")} if "<|return|>" in found else ids)


def _vocabulary(file: GGUFFile) -> _Vocabulary:
    """Without the names that the converter made up for the model's padding."""
    tokens = file.get("tokenizer.ggml.tokens") or []
    kinds = file.get("tokenizer.ggml.token_type") or [TokenType.NORMAL] * len(tokens)
    if not tokens or len(kinds) != len(tokens):
        raise ValueError(f"it has {len(tokens)} tokens, and the kinds of {len(kinds)}")
    while tokens[-1] == f"[PAD{len(tokens) - 1}]":
        tokens.pop()
    listed = zip(tokens, kinds, strict=False)
    kinds = [TokenType.CONTROL if _is_marker(*each) else each[1] for each in listed]
    return _Vocabulary(tokens, kinds)


def _is_marker(token: str, kind: int) -> bool:
    return kind == TokenType.NORMAL and bool(_MARKER.fullmatch(token))


def _byte_level(file: GGUFFile, vocabulary: _Vocabulary) -> tuple[Tokenizer, bool]:
    name = file.get("tokenizer.ggml.pre", "default")
    if not (rule := PRE_TOKENIZERS.get(name)):
        raise _unknown(file, f"the pre-tokenizer {name!r}")
    backend = Tokenizer(BPE(vocabulary.ids, _merges(file), ignore_merges=rule.whole_words))
    if file.get("tokenizer.ggml.normalizer.nfc", rule.nfc):
        backend.normalizer = normalizers.NFC()
    steps: list[Any] = [pre.Digits(individual_digits=True)] if rule.lone_digits else []
    if rule.pattern:
        steps.append(pre.Split(Regex(rule.pattern), "isolated"))
    steps.append(pre.ByteLevel(add_prefix_space=False, use_regex=not rule.pattern))
    backend.pre_tokenizer, backend.decoder = pre.Sequence(steps), decoders.ByteLevel()
    return backend, rule.bos


def _sentencepiece(file: GGUFFile, vocabulary: _Vocabulary) -> tuple[Tokenizer, bool]:
    has_merges = file.get("tokenizer.ggml.model") == "gemma4"
    merges = _merges(file) if has_merges else _merges_by_score(file, vocabulary)
    unknown = _roles(file, vocabulary).get("unk_token")
    model = BPE(vocabulary.ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    backend = Tokenizer(model)
    encoding: list[Any] = [normalizers.Replace(" ", SPACE)]
    decoding: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.get("tokenizer.ggml.add_space_prefix", True):
        decoding.append(decoders.Strip(" ", left=1))
        if file.get("tokenizer.ggml.metaspace.prepend_scheme") == "first":
            backend.pre_tokenizer = pre.Metaspace(SPACE, "first", split=False)
        else:  # after each special token too
            encoding.insert(0, normalizers.Prepend(SPACE))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)
    return backend, True


def _merges(file: GGUFFile) -> list[tuple[str, str]]:
    if (merges := file.get("tokenizer.ggml.merges")) is None:
        raise ValueError("it has no merges")
    return [(merge[: (at := merge.index(" ", 1))], merge[at + 1 :]) for merge in merges]


def _merges_by_score(file: GGUFFile, vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the highest score."""
    scores = file.get("tokenizer.ggml.scores") or [0] * len(vocabulary.tokens)
    listed = zip(vocabulary.tokens, vocabulary.kinds, scores, strict=False)
    normal = {token: score for token, kind, score in listed if kind == TokenType.NORMAL}
    if len(set(normal.values())) == 1:  # it came from a tokenizer.json, which has no scores
        normal = {token: -rank for rank, token in enumerate(normal)}
    # Among equal scores, as runs of spaces have, the longest left part goes first.
    ranked = [
        (-score, -at, token[:at], token[at:])
        for token, score in normal.items()
        for at in range(1, len(token))
        if token[:at] in normal and token[at:] in normal
    ]
    return [(left, right) for _, _, left, right in sorted(ranked)]


def _add_tokens(file: GGUFFile, vocabulary: _Vocabulary, backend: Tokenizer) -> None:
    """These are found in a text before it is cut into words."""
    model, architecture = file.get("tokenizer.ggml.model"), file.get("general.architecture")
    # No key says these two. Gemma 4's markers were special until they were converted.
    eats_spaces, all_special = (model, architecture) == ("llama", "phi3"), model == "gemma4"
    backend.add_tokens(
        [
            AddedToken(
                token,
                special=all_special or kind != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=eats_spaces and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(*vocabulary, strict=True)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
        ]
    )


def _roles(file: GGUFFile, vocabulary: _Vocabulary) -> dict[str, str]:
    is_sentencepiece = file.get("tokenizer.ggml.model") == "llama"
    usual = {"unknown": 0, "bos": 1, "eos": 2} if is_sentencepiece else {}
    ids = {
        role: file.get(f"tokenizer.ggml.{key}_token_id", usual.get(key, -1))
        for role, key in _ROLES.items()
    }
    tokens, kinds = vocabulary
    # A role makes its token special, and a config.json's pad_token_id of 0 may be the sign "!".
    return {
        role: tokens[at]
        for role, at in ids.items()
        if 0 <= at < len(tokens)
        and (kinds[at] != TokenType.NORMAL or re.fullmatch("<.+>", tokens[at]))
    }


def _around_text(file: GGUFFile, roles: dict[str, str], backend: Tokenizer, bos: bool) -> Any:
    # Gemma 4 needs its BOS, though its first files say not to add one.
    is_gemma4 = file.get("tokenizer.ggml.model") == "gemma4"
    wanted = {
        "bos_token": is_gemma4 or file.get("tokenizer.ggml.add_bos_token", bos),
        "eos_token": file.get("tokenizer.ggml.add_eos_token"),
    }
    added = {role: token for role, token in roles.items() if wanted.get(role)}
    pieces = [piece for piece in ("bos_token", "$A", "eos_token") if piece in (*added, "$A")]
    tokens = [
        {"id": role, "ids": [backend.token_to_id(token)], "tokens": [token]}
        for role, token in added.items()
    ]
    return processors.TemplateProcessing(single=pieces, pair="$A $B", special_tokens=tokens)


def _templates(file: GGUFFile) -> str | list[dict[str, str]] | None:
    default: str | None = file.get("tokenizer.chat_template")
    if not (names := file.get("tokenizer.chat_templates")):
        return default
    named = {name: file.get(f"tokenizer.chat_template.{name}") for name in names}
    named["default"] = default
    return [{"name": name, "template": text} for name, text in sorted(named.items()) if text]


def _unknown(file: GGUFFile, what: str) -> StartupError:
    return StartupError(
        f"{file.path} has {what}, which is not supported; give the model that it was converted "
        f"from as --tokenizer."
    )
