"""Tells the client and the operator which parts of a request had no effect."""

import logging
import re
from collections.abc import Iterable
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter

from octavo_core.errors import InvalidRequest

logger = logging.getLogger(__name__)

IGNORED_FIELDS = "x-octavo-ignored-fields"
DROPPED_KEYWORDS = "x-octavo-dropped-keywords"

# Two full headers still fit the 4 kB in which nginx by default reads all of a response's.
MAX_HEADER_BYTES = 1024
MAX_NAME_CHARS = 200
MAX_LOGGED_NAMES = 256
_INDEX = re.compile(r"\[\d+\]")


class IgnoredFieldPolicy:
    """Refuses, or else counts and logs, the ignored fields of all requests to one router."""

    def __init__(self, registry: CollectorRegistry, *, strict: bool) -> None:
        self.strict = strict
        self._logged: set[str] = set()
        about = "HTTP requests with a field that was ignored."
        self._requests = Counter("octavo:ignored_fields", about, ["route"], registry=registry)

    def record(self, route: str, names: Iterable[str]) -> None:
        self._requests.labels(route).inc()
        for name in names:
            kind = _INDEX.sub("[]", name)
            if kind not in self._logged and len(self._logged) < MAX_LOGGED_NAMES:
                self._logged.add(kind)
                logger.warning("Ignoring the field %s, first seen in a request to %s.", kind, route)


class Notices:
    """What one request is told."""

    def __init__(self, policy: IgnoredFieldPolicy, route: str) -> None:
        self._policy = policy
        self._route = route
        self._ignored = _Names()
        self._dropped = _Names()

    def ignore(self, paths: Iterable[str]) -> None:
        """Raises `InvalidRequest` under --strict-requests."""
        for path in paths:
            if self._policy.strict:
                reason = "would be ignored, and this server refuses that (--strict-requests)"
                raise InvalidRequest(path[:MAX_NAME_CHARS], reason)
            if not self._ignored.add(path):
                break

    def drop(self, keyword_paths: Iterable[str]) -> None:
        for path in keyword_paths:
            if not self._dropped.add(path):
                break

    def report(self) -> dict[str, str]:
        """Call it once, as the request succeeds. Returns headers for the response."""
        if self._ignored.names:
            self._policy.record(self._route, self._ignored.names)
        both = {IGNORED_FIELDS: self._ignored, DROPPED_KEYWORDS: self._dropped}
        return {header: each.header_value() for header, each in both.items() if each.names}


class _Names:
    """As many as fit a header. Of paths that differ only in their indices it keeps the first."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._kinds: set[str] = set()
        self._room = MAX_HEADER_BYTES - len("...")

    def add(self, path: str) -> bool:
        """Returns whether there is room for more."""
        path = path[:MAX_NAME_CHARS]
        if (kind := _INDEX.sub("[]", path)) not in self._kinds:
            self._kinds.add(kind)
            # A client chose the name, so it may hold commas and line breaks, or nothing at all.
            name = quote(path, safe="[]$")[:MAX_NAME_CHARS] or '""'
            self._room -= len(name) + len(", ")
            if self._room >= 0:
                self.names.append(name)
        return self._room >= 0

    def header_value(self) -> str:
        return ", ".join(self.names if self._room >= 0 else [*self.names, "..."])
