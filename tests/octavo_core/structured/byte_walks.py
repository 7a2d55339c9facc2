"""Texts that a grammar allows, written a byte at a time."""

import random

import numpy as np
from llguidance import LLTokenizer

BYTES = LLTokenizer("byte")


def walks(start, count):
    """Random walks through a grammar, none of which may meet a dead end."""
    chance, weights, found = random.Random(0), np.full(BYTES.vocab_size, 0.02), []
    weights[32:127] = 1
    weights[[*b'"}],', BYTES.eos_token]] = 25
    for _ in range(count):
        matcher, text = start.deep_copy(), []
        while len(text) < 400:
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(weights)] > 0
            assert not matcher.is_error(), (bytes(text), matcher.get_error())
            [token] = chance.choices(range(len(weights)), cum_weights=np.cumsum(weights * allowed))
            if token == BYTES.eos_token:
                found.append(bytes(text).decode())
                break
            matcher.consume_token(token)
            text.append(token)
    return found
