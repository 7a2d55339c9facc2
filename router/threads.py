"""Threads for blocking work, such as tokenising, in pools by the size of the job.

A megabyte of text takes a second, and so may a grammar. In one shared queue, a few such jobs would
make every short prompt wait for them. Within a pool, one API key cannot take every thread.
"""

import asyncio
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sized
from typing import TypeVar, TypeVarTuple

from octavo_core.api.call import Chat, Delta, GenerateInput, Prompt
from octavo_core.api.pooling import PoolingInput
from octavo_core.api.private_cache import Owner, owned_by
from octavo_core.frontend.input_processor import needs_grammar
from octavo_core.runtime.cgroup import available_cores
from octavo_core.runtime.fair_pool import FairPool

T = TypeVar("T")
Args = TypeVarTuple("Args")

THREADS = 6  # in each pool; they start when they are first needed
THREADS_OF_A_KEY = 4
LARGE_THREADS = 3  # fewer, since tokenising takes up to 160 bytes for each byte of text
# The sizes from which a job is medium, and large.
MEDIUM_BYTES = 32 << 10
LARGE_BYTES = 512 << 10
# A prompt of up to this many characters or ids takes less time to prepare than to hand to a thread.
SHORT_TEXT = 256
SHORT_TOKENS = 2048
# What counts as how many bytes, going by the time that it takes.
TOKEN_BYTES = 4
LOGPROB_BYTES = 256
VALUE_BYTES = 32  # each string, number, list or object in a chat
# A chat with more values than this is not walked to its end on the event loop.
MAX_VALUES = 4096


class Threads:
    def __init__(self) -> None:
        # A key's long jobs leave cores for the event loop, and for the other keys' jobs.
        half = max(1, available_cores() // 2)
        self._by_size = [
            FairPool("small", threads=THREADS, share=THREADS_OF_A_KEY),
            FairPool("medium", threads=THREADS, share=min(half, THREADS_OF_A_KEY)),
            FairPool("large", threads=LARGE_THREADS, share=min(half, LARGE_THREADS - 1)),
        ]
        self._grammars = FairPool("grammar", threads=THREADS, share=THREADS_OF_A_KEY)

    def for_size(self, size: int) -> FairPool:
        return self._by_size[bisect_right((MEDIUM_BYTES, LARGE_BYTES), size)]

    def for_input(self, given: GenerateInput) -> FairPool:
        """A grammar's size says little of its time, so those have a pool of their own."""
        size = input_size(given)
        return (
            self._grammars if size < LARGE_BYTES and needs_grammar(given) else self.for_size(size)
        )

    async def run(self, function: Callable[[*Args], T], *args: *Args, size: int, tenant: str) -> T:
        """A job waits only for those of like size, and hardly for those of another `tenant`.

        `size` is roughly the bytes that it reads or writes.
        """
        owned = owned_by(Owner(tenant))(function)
        return await asyncio.wrap_future(self.for_size(size).submit(tenant, owned, *args))

    def close(self) -> None:
        for pool in (*self._by_size, self._grammars):
            pool.close()


def is_short(given: GenerateInput) -> bool:
    """Whether an input is best prepared on the event loop itself."""
    prompt = given.prompt
    if isinstance(prompt, Chat) or not isinstance(prompt, Sized) or needs_grammar(given):
        return False
    if given.params.bad_words:  # each is tokenised twice
        return False
    return len(prompt) <= (SHORT_TEXT if isinstance(prompt, str) else SHORT_TOKENS)


def input_size(given: GenerateInput) -> int:
    """The size of the job of preparing an input, which has not been validated yet."""
    return prompt_size(given.prompt)


def prompt_size(prompt: Prompt) -> int:
    if isinstance(prompt, Chat):
        return _json_size([prompt.messages, prompt.tools, prompt.documents, prompt.template_kwargs])
    if isinstance(prompt, str):
        return len(prompt)
    return TOKEN_BYTES * len(prompt) if isinstance(prompt, Sized) else 0


def pooling_size(given: PoolingInput) -> int:
    """As `input_size`. An instruction is read with each text, and a query with its documents."""
    queries = given.queries or ()
    texts = sum(len(each) * (1 if isinstance(each, str) else TOKEN_BYTES) for each in given.texts)
    repeats = len(given.texts) if len(queries) == 1 else 1
    with_each = VALUE_BYTES + len(given.instruction or "")
    return texts + repeats * sum(map(len, queries)) + with_each * len(given.texts)


def output_size(delta: Delta) -> int:
    """The size of the job of encoding a delta."""
    logprobs = len(delta.logprobs) + len(delta.prompt_logprobs)
    return len(delta.text) + TOKEN_BYTES * len(delta.token_ids) + LOGPROB_BYTES * logprobs


def _json_size(values: list[object]) -> int:
    size = 0
    for value in values:  # it grows as it is walked
        size += VALUE_BYTES
        if isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, list | tuple | Mapping):
            if len(values) + len(value) > MAX_VALUES:
                return LARGE_BYTES
            values += value.values() if isinstance(value, Mapping) else value
    return size
