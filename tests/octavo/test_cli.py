from dataclasses import fields

import pytest
import typer
from typer.testing import CliRunner

from octavo.cli.options import with_settings
from octavo.supervisor.devices import share_devices
from octavo.supervisor.layout import ServerSettings, lay_out
from octavo_core.errors import StartupError
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.router import RouterSettings
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.serve import ServeSettings
from octavo_core.settings.service import ServiceSettings
from octavo_core.settings.worker import WorkerSettings


def parse(arguments=(), env=None):
    parsed = []

    def command(routing: RouterSettings, planning: PlannerSettings, service: ServiceSettings):
        parsed.extend([routing, planning, service])

    app = typer.Typer()
    app.command()(with_settings(command))
    result = CliRunner().invoke(app, list(arguments), env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return parsed


GIVEN = [
    RouterSettings(api_key=("a,b", "c"), routing_policy="round-robin"),
    PlannerSettings(enable_prefix_caching=False),
    ServiceSettings(port=0, drain_timeout=0.5),
]


def test_flags_fill_their_groups():
    flags = "--api-key a,b --api-key c --routing-policy round-robin --no-enable-prefix-caching"
    assert parse([*flags.split(), "--port=0", "--drain-timeout=0.5"]) == GIVEN


def test_settings_reach_a_child_through_its_environment():
    assert parse(env={k: v for group in GIVEN for k, v in group.variables().items()}) == GIVEN


def test_a_json_object_reaches_a_child_whole():
    overrides = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}, "name": "a b"}
    variables = WorkerSettings(hf_overrides=overrides).variables()
    assert WorkerSettings(hf_overrides=variables["OCTAVO_HF_OVERRIDES"]).hf_overrides == overrides


@pytest.mark.parametrize("given", ["{'a': 1}", "[1]", "", print])
def test_what_is_no_json_object_is_refused(given):
    with pytest.raises(StartupError, match="--hf-overrides must be a JSON object"):
        WorkerSettings(hf_overrides=given)


def test_a_flag_beats_its_variable():
    assert parse(["--plan-window=3"], {"OCTAVO_PLAN_WINDOW": "1"})[1].plan_window == 3


@pytest.mark.parametrize("key", ["", "two words"])
def test_a_key_that_a_variable_could_not_carry_is_refused_without_being_shown(key):
    with pytest.raises(StartupError) as refusal:
        RouterSettings(api_key=(key,))
    assert str(refusal.value) == "--api-key must be one word each time."


def test_no_flag_is_defined_twice():
    groups = [group.type for group in fields(ServerSettings)]
    names = [setting.name for group in groups for setting in fields(group)]
    assert len(names) == len(set(names))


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
    roles = lay_out("m", ServerSettings(worker=worker, parallel=parallel, replicas=replicas))
    assert [role.command for role in roles].count("worker") == 2
    assert "use --data-parallel-attention-size" in caplog.text


def test_serve_starts_some_replicas_to_prefill_and_the_rest_to_decode():
    def roles(worker=WorkerSettings(device="cpu"), caching=True, **flags):  # noqa: B008
        planning = PlannerSettings(enable_prefix_caching=caching)
        laid_out = lay_out("m", ServerSettings(worker, ServeSettings(**flags), planning=planning))
        return [each.variables.get("OCTAVO_ROLE") for each in laid_out if each.command == "worker"]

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
    assert lay_out("m", ServerSettings(worker, ServeSettings(data_parallel_size=2)))
    with pytest.raises(StartupError, match=r"2 is for each of 3 replicas, .* has 5\.00 GiB"):
        lay_out("m", ServerSettings(worker, ServeSettings(data_parallel_size=3)))


def test_a_later_node_runs_only_its_ranks():
    parallel = ParallelSettings(tensor_parallel_size=2, nnodes=2, node_rank=1)
    assert [role.command for role in lay_out("m", ServerSettings(parallel=parallel))] == ["worker"]


@pytest.mark.parametrize(("quota", "ranks", "threads"), [(4, 1, "2"), (4, 4, "1"), (99, 2, "16")])
def test_cpu_replicas_share_the_containers_quota(monkeypatch, quota, ranks, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr("octavo_core.runtime.cgroup.cpu_quota", lambda *_: quota)
    assert share_devices("cpu", 2, ranks) == [{"OMP_NUM_THREADS": threads}] * 2


def test_each_replica_gets_its_own_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    shares = [share["CUDA_VISIBLE_DEVICES"] for share in share_devices("auto", 2, 2)]
    assert shares == ["4,5", "6,7"]
    with pytest.raises(StartupError, match="needs 6 GPUs, but 4 are visible"):
        share_devices("auto", 3, 2)
