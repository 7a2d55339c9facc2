"""A tiny random model to deploy, with the answer that transformers gets from it."""

from pathlib import Path
from typing import NamedTuple

from transformers import AutoTokenizer

from gpu_worker.checkpoint.hub import fetch_tokenizer
from tests.support.checkpoints import greedy, reference_model, write_checkpoint
from tests.support.fake_engine import MODEL, VOCAB_SIZE

# Several blocks long, so that Redis hears of it.
PROMPT = "A router, a scheduler and a worker start in any order and find each other. " * 4
NEW_TOKENS = 8


class Tiny(NamedTuple):
    folder: Path
    answer: list
    text: str


def write_tiny(folder):
    files = fetch_tokenizer(MODEL)
    write_checkpoint(folder, tokenizer=files, vocab_size=VOCAB_SIZE)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    answer = greedy(reference_model(folder), tokenizer.encode(PROMPT), NEW_TOKENS)
    return Tiny(folder, answer, tokenizer.decode(answer))
