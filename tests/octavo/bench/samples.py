"""Samples whose figures can be worked out by hand."""

from octavo.bench.target import Sample
from octavo_core.api.call import Usage


def done(due, first, ended, tokens, *, sent=None, prompt=10, cached=0, gaps=(), asked=None):
    return Sample(
        max_tokens=asked or tokens,
        due=due,
        sent=due if sent is None else sent,
        first=first,
        ended=ended,
        gaps=list(gaps),
        usage=Usage(prompt, tokens, cached),
    )


def failed(due, ended, error, first=None):
    return Sample(max_tokens=5, due=due, sent=due, first=first, ended=ended, error=error)


# TTFT 100, 200, 400 and 300 ms; TPOT 100, 50, 200 and none; E2E 500, 700, 800 and 300.
RUN = [
    done(10.0, 10.1, 10.5, 5, gaps=[0.1, 0.3]),
    done(10.0, 10.2, 10.7, 11, cached=8, gaps=[0.5]),
    done(11.0, 11.4, 11.8, 3, sent=11.25, asked=9, gaps=[0.4]),
    done(11.5, 11.8, 11.8, 1, prompt=30),
    failed(11.9, 12.0, "refused", first=11.95),
]
