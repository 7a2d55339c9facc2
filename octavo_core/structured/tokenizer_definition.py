"""A model's tokenizer.json, changed to suit llguidance.

Where a grammar leaves no choice of text, llguidance tokenises that text and allows only the result.
The tokens must then spell exactly that text, which a tokenizer does not promise.
"""

import json
from typing import Any

from octavo_core.text.tokenizer import Tokenizer

Step = dict[str, Any]  # a normaliser, a pre-tokeniser or a decoder

# An added token that is "normalized" is looked for with this before it. llguidance then takes the
# step away from the text, so the token is never found there, yet keeps its name and its id.
_HIDE_ADDED_TOKENS = {"type": "Prepend", "prepend": "\ufdd0"}


def grammar_definition(tokenizer: Tokenizer, vocab_size: int) -> str:
    definition = json.loads(tokenizer.definition())
    # Tokens added for images may have no logit.
    added = [token for token in definition["added_tokens"] if token["id"] < vocab_size]
    for token in added:
        # What llguidance counts as special, and so lets no text of a grammar match.
        is_control = token["special"] or (token["content"][0], token["content"][-1]) == ("<", ">")
        token.update(normalized=is_control, lstrip=False, rstrip=False)
    splitters = _steps(definition["pre_tokenizer"], "pretokenizers")
    for step in splitters:
        if step["type"] == "ByteLevel":
            step["add_prefix_space"] = False
    # Only the step that spells a space in the vocabulary's way keeps the text as it is.
    spaces = [
        step
        for step in _steps(definition["normalizer"], "normalizers")
        if step["type"] == "Replace" and step["pattern"] == {"String": " "}
    ]
    definition.update(
        added_tokens=added,
        normalizer={"type": "Sequence", "normalizers": [_HIDE_ADDED_TOKENS, *spaces]},
        decoder=_decoder(_steps(definition["decoder"], "decoders")),
    )
    return json.dumps(definition)


def _steps(step: Step | None, key: str) -> list[Step]:
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    return [each for inner in step[key] for each in _steps(inner, key)]


def _decoder(steps: list[Step]) -> Step:
    """llguidance knows two: byte-level BPE's, and sentencepiece's with byte fallback."""
    for step in steps:
        if step["type"] == "ByteLevel":
            return step
        if step["type"] == "Metaspace":
            space = {"type": "Replace", "pattern": {"String": step["replacement"]}, "content": " "}
            return {"type": "Sequence", "decoders": [space, {"type": "ByteFallback"}]}
    return {"type": "Sequence", "decoders": steps}
