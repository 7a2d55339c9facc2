"""A router of several processes. Each call here is a new connection, so any may answer."""

from collections import Counter

from tests.support.scraping import samples

# The kernel picks a process for each connection. This many miss one of two once in 2 ** 23 runs.
CONNECTIONS = 24


def by_process(router, name):
    values = Counter()
    for sample in samples(router):
        if sample.name == name and sample.labels["source"] == "router":
            values[sample.labels["process"]] += sample.value
    return values
