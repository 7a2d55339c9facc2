"""The machinery behind every HTTP API, under an API that has none of OpenAI's shapes."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import httpx2
import pytest
from prometheus_client import CollectorRegistry

from octavo_core.api.call import GenerateInput
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.errors import InvalidRequest
from octavo_core.protocol.request import End
from octavo_core.settings.router import RouterSettings
from router.admission.control import Admission
from router.admission.exchange import Exchange
from router.api.endpoint import Caller, Endpoint, Job, sse_event
from router.api.notices import IgnoredFieldPolicy, Notices
from router.api.response import JobResponse
from router.api.schema import Fields
from router.http.app import build_app
from router.http.endpoints import ENDPOINTS
from router.metrics import RouterMetrics
from router.openai.completions import completion_job
from router.openai.requests import CompletionRequest
from tests.router.scripted import ScriptedScheduler, running_router, spec


class BusyDispatcher:
    """Its one text thread finishes only what the test tells it to."""

    def __init__(self):
        self.queue = []
        self.started = 0
        self.admission = Admission(RouterSettings(), RouterMetrics())

    def hold_reply(self, _):
        return contextlib.nullcontext()

    async def wait_for_a_thread(self, *_):
        self.queue.append(asyncio.Event())
        await self.queue[-1].wait()

    @contextlib.asynccontextmanager
    async def prepare(self, *_):
        self.started += 1
        await self.wait_for_a_thread()
        await asyncio.Event().wait()
        yield


async def test_prompts_of_a_batch_do_not_queue_ahead_of_other_requests():
    dispatcher, prompts, closed = BusyDispatcher(), 20, asyncio.Event()
    job = completion_job(CompletionRequest(prompt=[[5]] * prompts), Caller())
    notices = Notices(IgnoredFieldPolicy(CollectorRegistry(), strict=False), "/v1/completions")
    replying = asyncio.create_task(
        JobResponse(dispatcher, job, notices, Exchange())({}, closed.wait, None)
    )
    while dispatcher.started < prompts:
        await asyncio.sleep(0)
        assert len(dispatcher.queue) <= 2
        if len(dispatcher.queue) == 2:
            dispatcher.queue.pop(0).set()
    closed.set()
    await replying


class ToyRequest(Fields):
    prompts: list[list[int]]
    live: bool = False
    most: int | None = None  # prompt tokens in all


class ToyEncoder:
    def open(self, prepared):
        return sse_event([[len(each.prompt), each.model_spec.identity] for each in prepared], b"go")

    def event(self, number, delta):
        return sse_event(list(delta.token_ids), b"ids")

    def close(self, usage):
        return sse_event(usage.completion_tokens, b"end")

    def error(self, error):
        return sse_event(type(error).__name__, b"oops")

    def body(self, prepared, choices, usage):
        return json.dumps([[number, delta.token_ids] for number, delta in choices]).encode()


def toy_job(request, caller):
    def check(batch):
        if sum(len(each.prompt) for each in batch) > request.most:
            raise InvalidRequest("prompt", "too many")

    params = SamplingParams(max_tokens=2)
    return Job(
        request_id="toy",
        inputs=[GenerateInput(prompt=each, params=params) for each in request.prompts],
        stream=request.live,
        encoder=ToyEncoder(),
        aliases={"prompt": "prompts"},
        check=None if request.most is None else check,
    )


TOY = Endpoint(
    name="toy",
    path="/toy",
    schema=ToyRequest,
    example={"prompts": [[1]]},
    response_schema=list,
    error_schema=dict,
    translate=toy_job,
    error_body=lambda error: {"oops": str(error)},
)


@pytest.fixture
async def served():
    ENDPOINTS.append(TOY)
    async with (
        ScriptedScheduler(spec("r0")) as scheduler,
        running_router(scheduler, api_key=("k",)) as router,
    ):
        transport = httpx2.ASGITransport(build_app(router.dispatcher, RouterSettings()))
        http = httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1")

        def post(key="k", **body):
            headers = {"Authorization": f"Bearer {key}"}
            return asyncio.create_task(http.post("/toy", json=body, headers=headers))

        yield SimpleNamespace(scheduler=scheduler, dispatcher=router.dispatcher, post=post)
    ENDPOINTS.remove(TOY)


@pytest.mark.parametrize(
    ("end", "last"),
    [(End.LENGTH, "event: end\ndata: 2"), (End.FAILED, 'event: oops\ndata: "RequestFailed"')],
)
async def test_stream_opens_with_the_model_that_runs_it_and_ends_as_its_encoder_says(
    served, end, last
):
    scheduler, response = served.scheduler, served.post(prompts=[[1, 2, 3]], live=True)
    _, [request] = await scheduler.submission()
    scheduler.send(request, end=End.MOVED)
    scheduler.announce(spec("newer", identity="two"))
    _, [request] = await scheduler.submission()
    scheduler.send(request, [7, 8] if end is End.LENGTH else [7])
    scheduler.send(request, at=1, end=End.FAILED)
    first, ids, ending, _ = (await response).text.split("\n\n")
    assert (first, ending) == ('event: go\ndata: [[3,"two"]]', last)
    assert ids.startswith("event: ids\ndata: [7")
    assert served.dispatcher.open_requests == 0


async def test_batch_runs_only_once_all_of_it_has_passed_its_check(served):
    refused = await served.post(prompts=[[1], [2], [3]], most=2)
    assert (refused.status_code, refused.json()) == (400, {"oops": "prompts: too many"})
    assert (served.dispatcher.routing.routes, served.dispatcher.open_requests) == ({}, 0)

    response = served.post(prompts=[[1], [2], [3]], most=3)
    for _ in range(3):
        _, [request] = await served.scheduler.submission()
        served.scheduler.send(request, [int(request.prompt[0])] * 2, end=End.LENGTH)
    assert (await response).json() == [[0, [1, 1]], [1, [2, 2]], [2, [3, 3]]]


async def test_errors_before_the_endpoint_is_reached_have_its_shape(served):
    for response, status in ((served.post("wrong"), 401), (served.post(prompts=5), 400)):
        assert ((await response).status_code, list((await response).json())) == (status, ["oops"])
