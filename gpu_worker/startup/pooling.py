"""What a worker's start does for a model that embeds or reranks."""

from dataclasses import replace

from gpu_worker.checkpoint.checkpoint import Checkpoint
from octavo_core.errors import StartupError
from octavo_core.text.tokenizer import Tokenizer


def with_score_token_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> Checkpoint:
    """`classifier_from_token` spells the tokens that sentence-transformers numbers."""
    if not (pooling := checkpoint.pooling):
        return checkpoint
    ids = []
    for token in pooling.score_tokens:
        found = tokenizer.token_id(token) if tokenizer and isinstance(token, str) else token
        if not isinstance(found, int) or not 0 <= found < checkpoint.config.vocab_size:
            raise StartupError(f"The model scores by the token {token!r}, which it does not have.")
        ids.append(found)
    return replace(checkpoint, pooling=replace(pooling, score_tokens=tuple(ids)))
