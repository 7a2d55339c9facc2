"""Which processes `octavo serve` starts, and with what."""

import pytest

from octavo.supervisor.layout import ServerSettings, lay_out
from octavo_core.errors import StartupError
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.serve import ServeSettings
from octavo_core.settings.service import ServiceSettings
from octavo_core.settings.worker import WorkerSettings


def laid_out(*groups, **named):
    """On free ports, since a server on this machine may have the default ones."""
    service = ServiceSettings(port=0, grpc_port=0)
    return lay_out("m", ServerSettings(*groups, service=service, **named))


def test_only_the_router_takes_the_host_and_all_share_a_fresh_token():
    service = ServiceSettings(host="127.0.0.2", port=0, grpc_port=0)
    roles = lay_out("model", ServerSettings(service=service))
    hosts = {role.command: role.variables.get("OCTAVO_HOST", "127.0.0.1") for role in roles}
    assert hosts == {"router": "127.0.0.2", "worker": "127.0.0.1", "scheduler": "127.0.0.1"}
    (token,) = {role.variables["OCTAVO_INTERNAL_TOKEN"] for role in roles}
    assert len(token) > 20


def test_vllms_flags_for_wide_experts_keep_their_meaning_and_name_ours(caplog):
    parallel = ParallelSettings(enable_expert_parallel=True)
    replicas = ServeSettings(data_parallel_size=2)
    worker = WorkerSettings(device="cpu")
    roles = laid_out(worker=worker, parallel=parallel, replicas=replicas)
    assert [role.command for role in roles].count("worker") == 2
    assert "use --data-parallel-attention-size" in caplog.text


def test_serve_starts_some_replicas_to_prefill_and_the_rest_to_decode():
    def roles(worker=WorkerSettings(device="cpu"), caching=True, **flags):  # noqa: B008
        planning = PlannerSettings(enable_prefix_caching=caching)
        specs = laid_out(worker, ServeSettings(**flags), planning=planning)
        return [each.variables.get("OCTAVO_ROLE") for each in specs if each.command == "worker"]

    assert roles(data_parallel_size=3, prefill_replicas=1) == ["prefill", "decode", "decode"]
    assert set(roles(data_parallel_size=2)) <= {None, "both"}
    with pytest.raises(StartupError, match="no replica to decode"):
        roles(prefill_replicas=1)
    with pytest.raises(StartupError, match="leave out --role"):
        roles(WorkerSettings(device="cpu", role="decode"), data_parallel_size=2, prefill_replicas=1)
    with pytest.raises(StartupError, match="--no-enable-prefix-caching"):
        roles(caching=False, data_parallel_size=2, prefill_replicas=1)


def test_the_host_tiers_of_all_replicas_must_fit_the_machine_together(monkeypatch):
    monkeypatch.setattr("octavo.supervisor.layout.available_memory", lambda: 5 * 2**30)
    worker = WorkerSettings(device="cpu", kv_offloading_size=2)
    assert laid_out(worker, ServeSettings(data_parallel_size=2))
    with pytest.raises(StartupError, match=r"2 is for each of 3 replicas, .* has 5\.00 GiB"):
        laid_out(worker, ServeSettings(data_parallel_size=3))


def test_a_later_node_runs_only_its_ranks():
    parallel = ParallelSettings(tensor_parallel_size=2, nnodes=2, node_rank=1)
    assert [role.command for role in laid_out(parallel=parallel)] == ["worker"]
