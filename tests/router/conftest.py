import httpx2
import pytest

from tests.support.chat_families import WIDE_VOCAB_SIZE, family_bundle
from tests.support.http_apis import CONTEXT, FAILING_TOKEN, KEY
from tests.support.openai_api import sdk, wait_for_models
from tests.support.services import PATIENCE, Cluster


@pytest.fixture(scope="package")
def scripted_routers():
    """A router with default settings and a strict one, over fakes that say what they are told."""
    with Cluster() as cluster:
        scheduler = cluster.scheduler()
        routers = [
            cluster.router(scheduler, api_key=KEY, strict_requests=strict)
            for strict in (None, True)
        ]
        for name in ("qwen", "smollm"):
            cluster.fake_worker(
                scheduler,
                family_bundle(name),
                name=name,
                vocab_size=WIDE_VOCAB_SIZE,
                max_model_len=CONTEXT,
                fail_on=FAILING_TOKEN,
                step_seconds=0.001,
            )
        for router in routers:
            wait_for_models(sdk(router.ready(), KEY), 2)
        yield routers
        assert not any("Traceback" in router.log for router in routers)


@pytest.fixture(scope="package")
def api(scripted_routers):
    """An HTTP client of the router with default settings."""
    url = scripted_routers[0].http_url
    with httpx2.Client(base_url=url, headers={"x-api-key": KEY}, timeout=PATIENCE) as client:
        yield client
