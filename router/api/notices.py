"""Tells the client and the operator which parts of a request had no effect."""

import logging
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter

from octavo_core.api.notices import MAX_NAME_CHARS, NameList, notice_headers
from octavo_core.errors import InvalidRequest

logger = logging.getLogger(__name__)

MAX_LOGGED_NAMES = 256


class IgnoredFieldPolicy:
    """Refuses, or else counts and logs, the ignored fields of all requests to one router."""

    def __init__(self, registry: CollectorRegistry, *, strict: bool) -> None:
        self.strict = strict
        self._logged: set[str] = set()
        about = "HTTP requests with a field that was ignored."
        self._requests = Counter("octavo:ignored_fields", about, registry=registry)

    def record(self, route: str, names: Iterable[str]) -> None:
        self._requests.inc()
        for name in names:
            if name not in self._logged and len(self._logged) < MAX_LOGGED_NAMES:
                self._logged.add(name)
                logger.warning("Ignoring the field %s, first seen in a request to %s.", name, route)


class Notices:
    """What one request is told."""

    def __init__(self, policy: IgnoredFieldPolicy, route: str) -> None:
        self._policy = policy
        self._route = route
        self._ignored = NameList()
        self._dropped = NameList()

    def ignore(self, paths: Iterable[str]) -> None:
        """Raises `InvalidRequest` under --strict-requests."""
        if not self._policy.strict:
            self._ignored.extend(paths)
        elif (first := next(iter(paths), None)) is not None:
            reason = "would be ignored, and this server refuses that (--strict-requests)"
            raise InvalidRequest(first[:MAX_NAME_CHARS], reason)

    def drop(self, keyword_paths: Iterable[str]) -> None:
        self._dropped.extend(keyword_paths)

    def report(self) -> dict[str, str]:
        """Call it once, as the request succeeds. Returns headers for the response."""
        if self._ignored.names:
            self._policy.record(self._route, self._ignored.names)
        return notice_headers(self._ignored, self._dropped)
