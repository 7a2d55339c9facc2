"""The bytes that each token adds to a text.

With this table, detokenising is a look-up and a UTF-8 decoder: constant work a token, and no
need to decode a window of earlier tokens again to see what the new one changed.
"""

import re

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def token_bytes(backend: tokenizers.Tokenizer) -> list[bytes]:
    """The table, by token id. An id that no token has adds nothing."""
    vocabulary: dict[str, int] = backend.get_vocab()
    decoder = str(backend.decoder)
    if byte_level := "ByteLevel" in decoder:
        found = _from_byte_alphabet(vocabulary)
    else:
        found = _from_decoder(backend, vocabulary, byte_fallback="ByteFallback" in decoder)
    for token_id, token in backend.get_added_tokens_decoder().items():
        if byte_level or token.special:
            found[token_id] = token.content.encode()
    return [found.get(token_id, b"") for token_id in range(max(found) + 1)]


def _from_byte_alphabet(vocabulary: dict[str, int]) -> dict[int, bytes]:
    """Byte-level BPE spells a visible byte as itself, and the rest as U+0100 and up, in order."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    to_byte = {0x100 + rank: byte for rank, byte in enumerate(hidden)}
    found = {}
    for token, token_id in vocabulary.items():
        try:
            found[token_id] = token.translate(to_byte).encode("latin-1")
        except UnicodeEncodeError:  # not of that alphabet, so it stands for itself
            found[token_id] = token.encode()
    return found


def _from_decoder(
    backend: tokenizers.Tokenizer, vocabulary: dict[str, int], byte_fallback: bool
) -> dict[int, bytes]:
    """Decode each token after an anchor, since sentencepiece drops the space that starts a text."""
    decode = backend.decoder.decode if backend.decoder else " ".join
    anchor = "a"
    found = {}
    for token, token_id in vocabulary.items():
        if byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            found[token_id] = bytes.fromhex(byte[1])
        else:
            found[token_id] = decode([anchor, token]).removeprefix(anchor).encode()
    return found
