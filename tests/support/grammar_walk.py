"""Writes random texts that a reply's grammar admits, as a model with no preferences might."""

import json
import random
from itertools import islice

import numpy as np

from octavo_core.structured.grammar import grammar_tokenizer, new_matcher

_AWKWARD = [*" \n\"'\\<>{}[](),:=-.0aé", "null", "None", "true", "12", "</", "]]"]
_MAX_STEPS = 400


def start_of(processor, tokenizer, params):
    """A matcher for the grammar that `prepare` would give a worker, with no trial compilation."""
    parts = [{"name": "answer", "lark_grammar": processor.tool_grammar(params).params.lark_grammar}]
    parts = [{"lark_grammar": frame}, *parts] if (frame := processor.frame()) else parts
    vocabulary = grammar_tokenizer(tokenizer, tokenizer.vocab_size, tokenizer.eos_ids)
    matcher = new_matcher(vocabulary, json.dumps({"grammars": parts}))
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def admits(start, tokenizer, text):
    matcher, ids = start.deep_copy(), tokenizer.encode(text)
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


def walked_replies(processor, tokenizer, params, count, prefix=""):
    """It tries the format's own markers and awkward characters first, then any allowed token."""
    start = start_of(processor, tokenizer, params)
    assert start.consume_tokens(tokenizer.encode(prefix)), start.get_error()
    markers = [
        piece
        for pattern in processor.new_parser.args[0].patterns()
        for piece in "".join(c if c < "\ue000" else "\0" for c in pattern).split("\0")
        if piece
    ]
    fragments = [tokenizer.encode(each) for each in markers + _AWKWARD]
    replies = (_walk(start.deep_copy(), tokenizer, fragments, seed) for seed in range(count * 4))
    found = list(islice((each for each in replies if each is not None), count))
    assert len(found) == count, "too few walks came to an end"
    return [prefix + each for each in found]


def _walk(matcher, tokenizer, fragments, seed):
    chance, ids = random.Random(seed), []
    for _ in range(_MAX_STEPS):
        if matcher.is_stopped() or (matcher.is_accepting() and chance.random() < 0.15):
            assert not matcher.is_error(), matcher.get_error()
            return tokenizer.decode(ids)
        tries = chance.choices(fragments, k=4)
        step = next((each for each in tries if matcher.validate_tokens(each) == len(each)), None)
        if step is None:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            others = [int(each) for each in allowed if each not in tokenizer.eos_ids]
            step = [chance.choice(others)] if others else []
        if not step:
            return tokenizer.decode(ids)
        assert matcher.consume_tokens(step), matcher.get_error()
        ids += step
    return None
