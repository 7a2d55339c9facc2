"""Records of calls that a test drives by hand."""

import gc
import weakref

import pytest

from octavo_core.frontend.output_processor import OutputProcessor
from octavo_core.protocol.request import Update
from octavo_core.settings.router import RouterSettings
from octavo_core.settings.service import DialSettings, ServiceSettings
from router.admission.exchange import Exchange
from router.keys import ANONYMOUS
from router.metrics import RouterMetrics
from router.records.recorder import RequestRecorder
from router.records.sentences import sentences
from router.routing.fleet import Fleet
from tests.support.texts import prepared


@pytest.fixture
def recorder():
    fleet = Fleet(ServiceSettings(), DialSettings(), 0)
    return RequestRecorder(fleet, RouterMetrics(), RouterSettings(vllm_metric_names=True))


def queue_for_a_second(recorder, call):
    exchange = Exchange(request_id="id", key=ANONYMOUS)
    with recorder.recording(exchange, {}.get), recorder.timing(exchange) as timing:
        choice, arrived = OutputProcessor(call, 0, 0.0), exchange.stages.arrived
        timing.follow(call, [choice])
        choice.attempt(1, "replica", "only", arrived - 1)
        choice.feed(Update(1, 0, cached_tokens=0), arrived)
    return exchange


@pytest.mark.parametrize(("options", "cause"), [({}, "shared prefix"), ({"regex": "a"}, "grammar")])
def test_a_wait_that_no_report_explains_names_what_it_could_be(recorder, options, cause):
    queue_for_a_second(recorder, prepared(**options))
    [record] = recorder.find("id", ANONYMOUS)
    [queued] = (line for line in sentences(record) if line.startswith("It queued for 1.00 s"))
    assert cause in queued


def test_an_exchange_that_outlives_its_request_keeps_no_prompt(recorder):
    call = prepared()
    prompt = weakref.ref(call.prompt)
    gc.disable()
    try:
        exchange = queue_for_a_second(recorder, call)
        del call
        assert exchange and prompt() is None
    finally:
        gc.enable()
