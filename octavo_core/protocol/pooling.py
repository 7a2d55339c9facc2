"""Pooling: a model that answers a prompt with one vector, and generates nothing.

The task follows from the model, so every request to such a replica is pooled. It ends with the
step that computes its last token. The replica gives the vector as the model's last layer leaves it,
and the edge shortens, normalises or squashes it, since a call may ask for those to differ.
"""

from dataclasses import dataclass
from enum import StrEnum


class Task(StrEnum):
    GENERATE = "generate"
    EMBED = "embed"  # a text gives an embedding
    SCORE = "score"  # a query and a document, read together, give a score


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingSpec:
    task: Task
    dimensions: int  # of the vector; 1 for a score
    # It reads a prompt in one step, keeps no KV, and so has no prefix to reuse: an encoder.
    whole_prompts: bool = False
    # Its vector is made from every token's state, as a mean is, so it reads no cached prefix.
    reads_all_tokens: bool = False
    normalize: bool = False  # an embedding is scaled to length 1
    sigmoid: bool = False  # a score is squashed to between 0 and 1
    lowercase: bool = False  # texts are put in lower case before they are tokenised
    # The lengths that it was trained to be cut to, or none if it does not say.
    matryoshka_dimensions: tuple[int, ...] = ()
    prompt: str = ""  # goes before each text, from the model's `default_prompt_name`
    # The chat template joins a query and a document, as messages with those roles. Otherwise the
    # tokenizer joins them as a pair.
    pair_template: bool = False
    # A decoder's classifier reads the last token that is not this one, as transformers' does.
    pad_id: int | None = None
