"""What an operator sees of two adapters that take turns in one slot of a fake worker."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.fake_adapters import write_adapter
from tests.support.otlp import Receiver
from tests.support.services import Cluster, wait_for

NAMES = ["<b>one</b>", "<b>two</b>"]


@pytest.mark.slow
def test_the_doctor_the_dashboard_and_traces_tell_of_waits_for_a_slot(keep_calling, open_page):
    with Receiver() as collector, Cluster() as cluster:
        modules = []
        for number, name in enumerate(NAMES):
            write_adapter(folder := cluster.folder / str(number), name)
            modules.append(f"{name}={folder}")
        scheduler = cluster.scheduler()
        traces = {"OTEL_BSP_SCHEDULE_DELAY": "20"}
        router = cluster.router(scheduler, otlp_traces_endpoint=collector.grpc_endpoint, env=traces)
        lora = {"enable_lora": True, "max_loras": 1, "lora_modules": modules}
        cluster.fake_worker(scheduler, step_seconds=0.01, **lora)
        cluster.ready()
        for name in NAMES:
            keep_calling(router, 2, "Hello", 50, model=name)

        page = open_page(router)
        expect(page.locator("#replicas .slots")).to_have_text(
            re.compile(r"1 of 1 adapter slots in use\. Requests wait for one\. Loaded: <b>\w+</b>")
        )
        expect(
            page.get_by_role("heading", name="Requests wait for an adapter slot")
        ).to_be_visible()
        expect(page.locator("#model option")).to_have_text(["fake", *NAMES])

        waited = "octavo.wait.adapter_slot_seconds"
        queue = wait_for(lambda: next((s for s in collector.spans if waited in s.attributes), None))
        parent = queue.message.parent_span_id
        [root] = wait_for(lambda: [s for s in collector.spans if s.message.span_id == parent])
        assert root.attributes["gen_ai.response.model"] in NAMES
        assert root.attributes["octavo.base_model"] == "fake"
