"""Log lines for people, or as JSON for collectors. Pass a request's id in `extra`."""

import json
import logging
import traceback
from collections.abc import Iterator
from datetime import UTC, datetime

from octavo_core.errors import OctavoError
from octavo_core.settings.service import ServiceSettings

_PACKAGES = ("octavo", "octavo_core", "kv_registry", "router", "scheduler_svc", "gpu_worker")


class _JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": record.getMessage(),
        }
        if request_id := getattr(record, "request_id", None):
            line["request_id"] = request_id
        if record.exc_info:
            line["exception"] = record.exc_text or self.formatException(record.exc_info)
        return json.dumps(line)


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        # Quoted, since the caller chose it and it could hold a line break.
        request_id = getattr(record, "request_id", None)
        return f"{line} [request {request_id!r}]" if request_id else line


def _withhold_messages(record: logging.LogRecord) -> bool:
    """Cut an exception down to its type and its stack, since its own words may quote a prompt."""
    if record.exc_info and (error := record.exc_info[1]):
        record.exc_text = "".join(_outline(error, set())).rstrip()
    return True


def _outline(error: BaseException, seen: set[int]) -> Iterator[str]:
    seen.add(id(error))
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for earlier in (cause, *members):
        if earlier is not None and id(earlier) not in seen:
            yield from _outline(earlier, seen)
            yield "\nWhich led to:\n\n"
    yield "Traceback (most recent call last):\n"
    yield from traceback.format_tb(error.__traceback__)
    yield type(error).__name__ + (f": {error}\n" if isinstance(error, OctavoError) else "\n")


def configure(service: str, settings: ServiceSettings) -> None:
    handler = logging.StreamHandler()
    if settings.log_format == "json":
        handler.setFormatter(_JsonFormatter(service))
    else:
        pattern = f"%(asctime)s {service:<9} %(levelname)-7s %(message)s"
        handler.setFormatter(_TextFormatter(pattern, "%H:%M:%S"))
    if service == "router":  # the one service that has a prompt's text, and the keys
        handler.addFilter(_withhold_messages)
    # Libraries stay at warnings whatever the level: their debug lines may quote a prompt.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(settings.log_level.upper())
