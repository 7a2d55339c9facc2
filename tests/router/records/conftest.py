import pytest

from tests.router.records.fleet import FAILING_TOKEN, KEYS, Fleet
from tests.support.otlp import Receiver
from tests.support.services import Cluster


@pytest.fixture(scope="package")
def collector():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="package")
def fleet(collector):
    """A router with three keys, traces and vLLM's metrics, over three fake models."""
    with Cluster() as cluster:
        (keys := cluster.folder / "keys.yaml").write_text(KEYS)
        scheduler = cluster.scheduler()
        router = cluster.router(
            scheduler,
            api_keys_file=keys,
            vllm_metric_names=True,
            otlp_traces_endpoint=collector.grpc_endpoint,
            env={"OTEL_BSP_SCHEDULE_DELAY": "20"},
        )
        cluster.fake_worker(scheduler, step_seconds=0.001, check_kv=False, fail_on=FAILING_TOKEN)
        slow = {"bundle": b"", "step_seconds": 0.01}
        cluster.fake_worker(scheduler, name="one-row", max_num_seqs=1, **slow)
        cluster.fake_worker(scheduler, name="tight", num_blocks=9, max_model_len=128, **slow)
        with Fleet(cluster, scheduler, router, keys) as started:
            started.wait_for_models("fake", "one-row", "tight")
            yield started
        assert "Traceback" not in router.log
