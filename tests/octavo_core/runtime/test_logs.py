import logging

import pytest

from octavo_core.errors import Unavailable
from octavo_core.runtime import logs
from octavo_core.settings.service import ServiceSettings


def fail_on(prompt):
    try:
        int(prompt)
    except ValueError as error:
        raise ExceptionGroup(prompt, [KeyError(prompt), Unavailable("no replica")]) from error


@pytest.mark.parametrize("log_format", ["text", "json"])
@pytest.mark.parametrize("service", ["router", "worker"])
def test_a_router_logs_where_an_exception_arose_but_not_its_words(
    service, log_format, capsys, monkeypatch
):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logs, "_PACKAGES", ())
    logs.configure(service, ServiceSettings(log_format=log_format))
    prompt = "xyzzy"
    try:
        fail_on(prompt)
    except ExceptionGroup:
        logging.getLogger("uvicorn.error").exception("It failed.")
    written = capsys.readouterr().err
    for part in ("It failed.", "fail_on", "ValueError", "KeyError", "Unavailable: no replica"):
        assert part in written
    assert (prompt in written) == (service == "worker")
