"""The headers, or gRPC metadata, that name the parts of a request which had no effect."""

import re
from collections.abc import Iterable
from urllib.parse import quote

IGNORED_FIELDS = "x-octavo-ignored-fields"
DROPPED_KEYWORDS = "x-octavo-dropped-keywords"
NOTICE_HEADERS = (IGNORED_FIELDS, DROPPED_KEYWORDS)

# Two full headers still fit the 4 kB in which nginx by default reads all of a response's.
MAX_HEADER_BYTES = 1024
MAX_NAME_CHARS = 200
_INDEX = re.compile(r"\[\d+\]")


class NameList:
    """As many paths as fit a header. Of those that differ only in an index it keeps the first."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self.names: dict[str, str] = {}  # escaped, each under the same without its indices
        self._room = MAX_HEADER_BYTES - len("...")
        self.extend(paths)

    def extend(self, paths: Iterable[str]) -> None:
        for path in paths:
            # A client chose the name, so it may hold commas and line breaks, or nothing at all.
            name = quote(path[:MAX_NAME_CHARS], safe="[]$")[:MAX_NAME_CHARS] or '""'
            if (kind := _INDEX.sub("[]", name)) not in self.names:
                self._room -= len(name) + len(", ")
                if self._room < 0:
                    return
                self.names[kind] = name

    def header_value(self) -> str:
        return ", ".join([*self.names.values(), *(["..."] if self._room < 0 else [])])


def notice_headers(ignored: NameList, dropped: NameList) -> dict[str, str]:
    both = zip(NOTICE_HEADERS, (ignored, dropped), strict=True)
    return {header: each.header_value() for header, each in both if each.names}
