"""Log lines for people, or as JSON for collectors. Pass a request's id in `extra`."""

import json
import logging
from datetime import UTC, datetime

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
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        # Quoted, since the caller chose it and it could hold a line break.
        request_id = getattr(record, "request_id", None)
        return f"{line} [request {request_id!r}]" if request_id else line


def configure(service: str, settings: ServiceSettings) -> None:
    handler = logging.StreamHandler()
    if settings.log_format == "json":
        handler.setFormatter(_JsonFormatter(service))
    else:
        pattern = f"%(asctime)s {service:<9} %(levelname)-7s %(message)s"
        handler.setFormatter(_TextFormatter(pattern, "%H:%M:%S"))
    # Libraries stay at warnings whatever the level: their debug lines may quote a prompt.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(settings.log_level.upper())
