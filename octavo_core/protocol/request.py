"""A request as the scheduler sees it, and the updates that come back for it.

Everything here has passed validation at the edge and is trusted. One request is one choice.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from octavo_core.protocol.images import ImageFile, ImageSpan
from octavo_core.protocol.kv_transfer import KVSource

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]

# How a worker begins an error that is certainly the request's own, and would recur anywhere.
GRAMMAR_ERROR = "the grammar "
IMAGE_ERROR = "an image "  # and then the `error` of an `ImageReply`
# How it begins, ahead of a number, if an image may fare better elsewhere, as with more memory.
IMAGE_FAULT = "image "


@dataclass(frozen=True, slots=True)
class BadWord:
    """Its last token is masked whenever the output, without the prompt, ends in all the others."""

    token_ids: tuple[int, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """How to choose a request's tokens, with every default filled in."""

    max_tokens: int
    min_tokens: int = 0  # stop ids are masked until this many tokens are out
    temperature: float = 0.0  # exactly 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    min_p: float = 0.0
    # The noise at each output position is a pure function of these two and the token id.
    seed: int = 0
    choice: int = 0
    # The user's stop ids, and the model's EOS ids unless those are ignored.
    stop_ids: frozenset[int] = frozenset()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: frozenset[int] = frozenset()  # empty allows all
    bad_words: tuple[BadWord, ...] = ()
    # The alternatives to report, in place of the best. `logprobs` is then their number.
    logprob_token_ids: tuple[int, ...] = ()
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    prompt_logprobs: int | None = None
    grammar: str = ""  # in llguidance's own format


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Request:
    """A prompt, its settings and the tokens produced so far: enough to resume it anywhere."""

    id: int
    prompt: Ints
    sampling: Sampling
    cache_root: bytes
    prompt_hashes: Sequence[bytes]  # one for each full block of the prompt
    output: Sequence[int] = ()
    priority: int = 0
    tenant: str = ""  # stands for the caller's API key, and does not reveal it
    weight: float = 1.0  # of that key, above 0: busy keys share a replica in this proportion
    label: str = ""  # the caller's `request_id`, for logs
    adapter: str = ""  # the digest of its LoRA adapter, which `cache_root` covers too
    kv_source: KVSource | None = None
    images: tuple[ImageSpan, ...] = ()  # in the order of the prompt
    image_files: tuple[ImageFile, ...] = ()  # one for each digest among those
    second_segment: int = 0  # where the tokens of type 1 begin, in a pair for an encoder; 0 is none


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Submission:
    """The choices of one prompt, as they reach a scheduler."""

    replica_id: str
    requests: Sequence[Request]
    # As the router named them, so also those whose fields this release has dropped in decoding.
    features: frozenset[str] = frozenset()
    # It has had its turn in another queue, so it goes before its key's others and is not refused.
    requeued: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Logprobs:
    """The model's own log-probabilities, before any penalty, mask or temperature."""

    chosen: Floats  # [positions]
    top_ids: Ints  # [positions, k], best first or in the order of `logprob_token_ids`
    top: Floats  # [positions, k]

    def head(self, positions: int) -> "Logprobs":
        return Logprobs(self.chosen[:positions], self.top_ids[:positions], self.top[:positions])

    @staticmethod
    def from_flat(chosen: Floats, top_ids: Ints, top: Floats) -> "Logprobs":
        shape = (len(chosen), len(top_ids) // max(1, len(chosen)))
        return Logprobs(chosen, top_ids.reshape(shape), top.reshape(shape))

    @staticmethod
    def join(parts: Sequence["Logprobs"]) -> "Logprobs":
        return Logprobs(
            np.concatenate([part.chosen for part in parts]),
            np.concatenate([part.top_ids for part in parts]),
            np.concatenate([part.top for part in parts]),
        )


class End(StrEnum):
    """Why a scheduler has let go of a request."""

    STOP = "stop"  # the last token is one of its stop ids
    LENGTH = "length"
    FAILED = "failed"
    FAULTED = "faulted"  # a router's reading of a failure that may be the replica's, and is retried
    WITHDRAWN = "withdrawn"  # its router took it out of the queue, for a shorter wait elsewhere
    REFUSED = "refused"  # the queue was full
    NO_ADAPTER = "no_adapter"  # the replica does not hold its adapter; another may
    MOVED = "moved"  # the replica is draining or already gone; resuming costs no crash
    LOST = "lost"  # the replica died or froze while it ran


@dataclass(slots=True)
class Update:
    """What happened to one request in one step."""

    request_id: int
    offset: int  # of token_ids[0] in the request's output
    token_ids: Sequence[int] = ()
    logprobs: Logprobs | None = None  # for token_ids
    # For every prompt token but the first. It comes with the first output token, and is None
    # even then if the prompt is a single token.
    prompt_logprobs: Logprobs | None = None
    # Set each time the request leaves the queue: how many of its tokens were found cached.
    cached_tokens: int | None = None
    restored_tokens: int = 0  # of those: from the replica's host memory or disk
    transferred_tokens: int = 0  # and from another replica
    preempted: bool = False
    drafted: int = 0  # when above 0, all of token_ids but the last were accepted drafts
    pooled: Floats | None = None  # a pooling model's answer. It has no tokens, and ends as STOP
    end: End | None = None
    error: str = ""
