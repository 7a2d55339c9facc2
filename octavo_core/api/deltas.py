"""Ranks the log-probabilities of a delta, as every API does."""

from collections.abc import Iterator

from octavo_core.api.call import TokenLogprob


def with_ranks(
    entry: TokenLogprob, top: int | None = None
) -> Iterator[tuple[TokenLogprob, int | None]]:
    """A position's own token and then its best alternatives, each with its rank if known."""
    ranks = {other.token_id: rank for rank, other in enumerate(entry.top, 1)}
    return ((each, ranks.get(each.token_id)) for each in (entry, *entry.top[:top]))
