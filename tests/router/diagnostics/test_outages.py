"""Each outage is caused in real processes, over fake engines, and must show in three places: the
doctor, the chart's alert rules in a real Prometheus, and the page in Chromium."""

import json
import re
import signal
from itertools import count

import httpx2
import psutil
import pytest
from playwright.sync_api import expect

from tests.support.dummy_model import DUMMY, write_dummy_model
from tests.support.prometheus import RULES, Prometheus
from tests.support.services import run_octavo, wait_for

PROMPT, FAILING_TOKEN = [1, 2, 3], 666
KEY = "an-admins-key"
PREFILL, DECODE = ({"role": role, "token_seconds": 2e-4} for role in ("prefill", "decode"))

_serial = count(1000)


class Fleet:
    """A router, a scheduler and workers, watched from the time that they are healthy."""

    def __init__(self, cluster, open_page, *workers, router=None, scheduler=None):
        self.cluster = cluster
        self.scheduler = cluster.scheduler(**scheduler or {})
        self.router = cluster.router(self.scheduler, **{"replica_timeout": 1} | (router or {}))
        self.workers = [self.add_worker(**options) for options in workers]
        self.prometheus = Prometheus(cluster, [self.router, self.scheduler, *self.workers])
        cluster.ready()
        self.page = open_page(self.router)
        self.status = self.page.get_by_role("status")
        if "api_keys_file" in (router or {}):
            self.page.get_by_label("This server needs an API key").fill(KEY)
            self.page.keyboard.press("Enter")
        expect(self.page.locator("#replicas tr")).to_have_count(len(workers))
        expect(self.status).to_have_text("Healthy")
        self.prometheus.scraped()
        wait_for(lambda: not self.prometheus.alerts(), "no alert")

    def add_worker(self, bundle=b"", **options):
        options = {"step_seconds": 0.02, "max_plan_wait": 0.0, "no_check_kv": True} | options
        return self.cluster.fake_worker(self.scheduler, bundle, **options)

    def findings(self, seconds=60):
        url, key = f"{self.router.http_url}/doctor", {"x-api-key": KEY}
        reply = httpx2.get(url, params={"seconds": seconds}, headers=key, timeout=60)
        return {each["code"]: each for each in reply.raise_for_status().json()["findings"]}

    def reports(self, code, status, alert, **labels):
        """Waits for all three, and returns the doctor's finding."""
        self.prometheus.wait_for_alert(alert, **labels)
        finding = wait_for(lambda: self.findings().get(code), code)
        card = self.page.locator(f"[data-code={code}]")
        expect(card).to_contain_text(finding["title"])
        expect(self.status).to_have_text(status)
        for replica in finding["replicas"]:
            expect(card.locator(".replicas")).to_contain_text(replica)
        return finding

    def doctor(self):
        return run_octavo("doctor", self.router.http_url)


@pytest.fixture
def start(cluster, open_page):
    return lambda *workers, **options: Fleet(cluster, open_page, *workers, **options)


def replica_of(worker):
    return re.findall(r"Attached to the scheduler at \S+ as (\S+)", worker.log)[-1]


def instance(service):
    return f"127.0.0.1:{service.port}"


def prompts(number, length):
    """Prompts that share no prefix."""
    return [[next(_serial)] * length for _ in range(number)]


def test_one_of_two_workers_is_killed_and_later_replaced(start):
    fleet = start({}, {})
    victim = fleet.workers[0]
    victim.kill()
    finding = fleet.reports("replica_lost", "Degraded", "OctavoReplicaLost", model_name="fake")
    assert finding["replicas"] == [replica_of(victim)]
    assert "Not replaced: 1" in fleet.findings(seconds=0.001)["replica_lost"]["evidence"]
    assert fleet.doctor().stdout.startswith("1. Warning: fake has lost 1 replica")

    victim.start()
    expect(fleet.page.locator("[data-code=replica_lost]")).to_contain_text("has been replaced")
    assert fleet.findings(seconds=0.001) == {}


@pytest.mark.slow
def test_a_replica_fails_every_request_beside_advice_on_tuning(start, keep_calling):
    fleet = start({"max_num_seqs": 1}, {"max_num_seqs": 1})
    outcomes = keep_calling(fleet.router, 8, PROMPT)
    expect(fleet.page.locator("[data-code=sequence_cap]")).to_be_visible()
    fleet.workers[0].signal(signal.SIGUSR1)
    finding = fleet.reports("replica_ejected", "Degraded", "OctavoReplicaEjected")
    assert finding["replicas"] == [replica_of(fleet.workers[0])]
    assert "the fake replica is broken" in finding["evidence"]
    assert list(fleet.findings()) == ["replica_ejected", "sequence_cap"]
    expect(fleet.page.locator(".finding").first).to_have_attribute("data-code", "replica_ejected")
    expect(fleet.page.locator("#replicas tr", has_text="ejected")).to_contain_text(
        finding["replicas"][0]
    )
    assert set(outcomes) == {"ok"}

    fleet.workers[0].signal(signal.SIGUSR1)
    expect(fleet.status).to_have_text("Could be faster")


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_models_last_replica_goes_while_another_model_serves(start, how):
    fleet = start({"name": "kept"}, {"name": "gone"})
    fleet.workers[1].signal(how)
    fleet.workers[1].wait()
    body = {"model": "gone", "prompt": PROMPT}
    for _ in range(4):  # and so past the time for which the router keeps the model's pool
        reply = httpx2.post(f"{fleet.router.http_url}/v1/completions", json=body, timeout=60)
        assert reply.status_code == 503
    finding = fleet.reports("model_lost", "Outage", "OctavoNoReplica", model_name="gone")
    assert (finding["model"], finding["replicas"]) == ("gone", [replica_of(fleet.workers[1])])
    assert "4 Unavailable" in fleet.findings()["failures"]["evidence"]
    assert ("replica_lost" in fleet.findings()) == (how == signal.SIGKILL)
    fleet.prometheus.wait_for_alert("OctavoCallsUnplaced", model_name="gone")
    assert "kept" not in str(fleet.prometheus.alerts())


@pytest.mark.slow
def test_of_three_models_that_nobody_calls_only_the_one_that_died_pages(start):
    died = "<i>died</i>"
    names = "kept", "retired", "retired", "asleep", died
    fleet = start(*({"name": name} for name in names), router={"expected_models": "asleep"})
    _, crashed_before, retired, asleep, victim = fleet.workers
    crashed_before.kill()
    fleet.prometheus.wait_for_alert("OctavoReplicaLost", model_name="retired")
    for worker in (retired, asleep):
        worker.signal(signal.SIGTERM)
        assert worker.wait() == 0
    victim.kill()

    def paged():
        alerts = [each["labels"] for each in fleet.prometheus.alerts()]
        return [each["model_name"] for each in alerts if each["alertname"] == "OctavoNoReplica"]

    def severities():
        findings = httpx2.get(f"{fleet.router.http_url}/doctor", timeout=60).json()["findings"]
        return {f["model"]: f["severity"] for f in findings if f["code"] == "model_lost"}

    fleet.prometheus.wait_for_alert("OctavoNoReplica", states=["firing"], model_name=died)
    assert paged() == [died]
    assert severities() == {died: "outage", "retired": "notice", "asleep": "notice"}
    expect(fleet.page.locator(".finding h3").first).to_have_text(f"No replica is serving {died}")

    for model in ("asleep", "retired"):  # the first would now be started by its autoscaler
        body = {"model": model, "prompt": PROMPT}
        httpx2.post(f"{fleet.router.http_url}/v1/completions", json=body, timeout=60)
    fleet.prometheus.wait_for_alert("OctavoNoReplica", model_name="retired")
    assert sorted(paged()) == [died, "retired"]
    assert set(severities().values()) == {"outage"}


@pytest.mark.slow
def test_the_only_model_is_missed_even_if_it_drained(start):
    fleet = start({})
    fleet.workers[0].signal(signal.SIGTERM)
    fleet.reports("model_lost", "Outage", "OctavoNoReplica", model_name="fake")


@pytest.mark.slow
def test_serve_is_told_to_stop_under_load(cluster, open_page, tmp_path):
    server = cluster.serve(write_dummy_model(tmp_path), max_num_seqs=1, drain_timeout=600, **DUMMY)
    prometheus, page = Prometheus(cluster, [server]), open_page(server.ready())
    prometheus.scraped()
    body = {"prompt": PROMPT, "max_tokens": 4000, "ignore_eos": True, "n": 64, "stream": True}
    with httpx2.stream("POST", f"{server.http_url}/v1/completions", json=body, timeout=60) as reply:
        assert reply.status_code == 200
        expect(page.locator("#replicas .running")).to_have_text("1")
        server.signal(signal.SIGTERM)
        expect(page.get_by_role("status")).to_have_text("Draining")
        prometheus.wait_for_alert("OctavoDraining", instance=instance(server))
        findings = httpx2.get(f"{server.http_url}/doctor", timeout=60).json()["findings"]
        assert findings[0]["code"] == "router_draining"
    assert server.wait() == 0
    expect(page.get_by_role("status")).to_have_text("No answer")


@pytest.mark.slow
def test_a_worker_drains_and_then_the_router_does_and_stops(start):
    slow = {"bundle": None, "step_seconds": 0.2, "drain_timeout": 600.0}
    fleet = start(slow, slow, router={"drain_timeout": 20})
    page = fleet.page
    page.get_by_label("Try a prompt").fill("Go on")
    page.get_by_label("Most tokens").fill("8000")
    page.get_by_role("button", name="Send").click()
    row = page.locator("#replicas tr", has=page.locator(".running", has_text="1"))
    [busy] = [each for each in fleet.workers if replica_of(each) == row.locator(".id").inner_text()]

    busy.signal(signal.SIGTERM)
    finding = fleet.reports("draining", "Draining", "OctavoDraining", model_name="fake")
    assert finding["replicas"] == [replica_of(busy)]
    expect(row.locator(".state")).to_have_text("draining")

    fleet.router.signal(signal.SIGTERM)
    fleet.reports("router_draining", "Draining", "OctavoDraining", instance=instance(fleet.router))
    so_far = page.locator("#answer").text_content()
    expect(page.locator("#outcome")).to_contain_text("The router shut down before the end")
    assert so_far and page.locator("#answer").text_content().startswith(so_far)

    assert fleet.router.wait() == 0
    assert_the_router_is_missed(fleet, "No router's HTTP port answers")


def assert_the_router_is_missed(fleet, doctors_words):
    expect(fleet.status).to_have_text("No answer")
    expect(fleet.page.locator("#stale")).to_contain_text(re.compile(r"since .*\d:\d\d:\d\d"))
    expect(fleet.page.locator("main")).to_have_css("opacity", "0.4")
    fleet.prometheus.wait_for_alert("OctavoServiceDown", instance=instance(fleet.router))
    told = fleet.doctor()
    assert told.returncode == 1 and doctors_words in told.stderr


@pytest.mark.slow
def test_the_router_hangs_and_comes_back(start):
    fleet = start({})
    fleet.router.signal(signal.SIGSTOP)
    assert_the_router_is_missed(fleet, "stopped or hung")
    fleet.router.signal(signal.SIGCONT)
    expect(fleet.status).to_have_text("Healthy")
    expect(fleet.page.locator("main")).to_have_css("opacity", "1")


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_the_scheduler_is_killed_or_hangs(start, how):
    fleet = start({})
    fleet.scheduler.signal(how)
    finding = fleet.reports("unreachable", "Outage", "OctavoSchedulerUnreachable")
    assert fleet.scheduler.grpc_address in finding["evidence"]
    assert list(fleet.findings()) == ["unreachable", "model_lost"]
    fleet.prometheus.wait_for_alert("OctavoServiceDown", instance=instance(fleet.scheduler))

    fleet.scheduler.kill()
    fleet.scheduler.start()
    expect(fleet.status).to_have_text("Healthy")


@pytest.mark.slow
def test_figures_are_marked_stale_before_a_hung_scheduler_is_given_up(start):
    fleet = start({}, router={"heartbeat_timeout": 600})
    fleet.scheduler.signal(signal.SIGSTOP)
    finding = fleet.reports("unreachable", "Outage", "OctavoServiceDown")
    assert finding["replicas"] == [replica_of(fleet.workers[0])]
    expect(fleet.page.locator("#replicas tr.stale .state")).to_have_text("no figures")


@pytest.mark.slow
def test_a_worker_hangs(start):
    fleet = start({}, {})
    fleet.workers[0].signal(signal.SIGSTOP)
    finding = fleet.reports("replica_lost", "Degraded", "OctavoReplicaLost")
    assert finding["replicas"] == [replica_of(fleet.workers[0])]
    fleet.prometheus.wait_for_alert("OctavoServiceDown", instance=instance(fleet.workers[0]))


@pytest.mark.slow
def test_a_step_hangs_in_a_worker_that_still_answers(start, keep_calling):
    fleet = start({"step_seconds": 1000.0}, scheduler={"step_timeout": 1000})
    keep_calling(fleet.router, 1, PROMPT)
    try:
        finding = fleet.reports("step_overdue", "Degraded", "OctavoStepsStopped")
        assert finding["replicas"] == [replica_of(fleet.workers[0])]
    finally:
        fleet.router.kill()


@pytest.mark.slow
def test_every_call_fails(start, keep_calling):
    fleet = start({"fail_on": FAILING_TOKEN})
    outcomes = keep_calling(fleet.router, 1, [FAILING_TOKEN])
    finding = fleet.reports("failures", "Outage", "OctavoRequestsFailing")
    assert set(outcomes) == {"RequestFailed"}
    assert finding["replicas"] == [replica_of(fleet.workers[0])]
    expect(fleet.page.locator("#failures-now")).to_have_text(re.compile("[1-9]"))


@pytest.mark.slow
def test_every_call_is_rejected(start, keep_calling):
    fleet = start({})
    keep_calling(fleet.router, 1, PROMPT, model="<b>made up</b>")
    finding = fleet.reports("rejected", "Degraded", "OctavoRejectingRequests")
    assert "ModelNotFound" in finding["evidence"] and "made up" not in fleet.page.content()


@pytest.mark.slow
def test_calls_are_shed_from_a_full_queue(start, keep_calling):
    fleet = start({"max_num_seqs": 1}, scheduler={"max_queued_requests": 2})
    keep_calling(fleet.router, 6, PROMPT)
    fleet.reports("refusals", "Degraded", "OctavoRefusingRequests")
    wait_for(lambda: list(fleet.findings()) == ["refusals", "sequence_cap"])


@pytest.mark.slow
def test_redis_is_killed(start, cluster):
    redis = cluster.redis().ready()
    fleet = start({}, router={"redis_url": redis.url}, scheduler={"redis_url": redis.url})
    redis.kill()
    fleet.reports("redis", "Degraded", "OctavoRedisUnreachable", reason="unreachable")


@pytest.mark.slow
def test_the_keys_file_breaks_and_a_key_meets_its_rate(start, keep_calling, tmp_path):
    keys = tmp_path / "keys.yaml"
    whole = f"keys:\n  - {{name: boss, key: {KEY}, admin: true, requests_per_minute: 1}}\n"
    keys.write_text(whole)
    fleet = start({}, router={"api_keys_file": keys})
    keys.write_text(whole + "  - {name: nobody}\n")
    finding = fleet.reports("keys_file", "Degraded", "OctavoKeysFileBroken")
    assert "line 3" in finding["evidence"] and KEY not in fleet.page.content()
    keys.write_text(whole)
    expect(fleet.status).to_have_text("Healthy")
    keep_calling(fleet.router, 1, PROMPT, api_key=KEY)
    expect(fleet.page.locator("[data-code=rate_limited]")).to_be_visible()


@pytest.mark.slow
def test_the_kv_disk_is_damaged_and_then_full(start, send, tmp_path):
    fleet = start({"num_blocks": 9, "host_blocks": 16, "disk_path": tmp_path})
    [worker], documents = fleet.workers, prompts(6, 129)
    send(fleet.router, documents, 1, at_once=1)
    expect(fleet.page.locator(".tiers")).to_contain_text(re.compile(r"Disk: [\d.]*[1-9]"))
    send(fleet.router, documents[:1], 1)
    expect(fleet.page.locator("[data-source=disk] b")).to_contain_text("128 (")
    assert fleet.findings() == {}

    [blocks] = tmp_path.rglob("*.blocks")
    with blocks.open("r+b") as file:
        file.write(b"\xff" * blocks.stat().st_size)
    send(fleet.router, documents[1:2], 1)
    finding = fleet.reports("kv_damaged", "Degraded", "OctavoKVDiskDamaged")
    assert finding["replicas"] == [replica_of(worker)]

    process = psutil.Process(worker.process.pid)
    limits = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (4096, limits[1]))
    send(fleet.router, prompts(6, 129), 1, at_once=1)
    assert fleet.reports("kv_disk", "Degraded", "OctavoKVDiskFault")["flag"] == "--kv-disk-size"
    process.rlimit(psutil.RLIMIT_FSIZE, limits)
    wait_for(lambda: "kv_disk" not in fleet.findings())


@pytest.mark.slow
def test_a_split_fleet_is_healthy_until_its_prefill_replica_leaves(start, send):
    fleet = start(PREFILL, DECODE)
    send(fleet.router, prompts(4, 641), 8, at_once=1)
    expect(fleet.page.locator("[data-source=peer] b")).to_contain_text("2,560 (50%)")
    assert sorted(fleet.page.locator(".role").all_inner_texts()) == ["decode", "prefill"]
    assert fleet.findings() == {} and fleet.prometheus.scraped().alerts() == []
    fleet.workers[0].signal(signal.SIGTERM)
    finding = fleet.reports("role_unpaired", "Degraded", "OctavoRoleUnpaired", model_name="fake")
    assert finding["replicas"] == [replica_of(fleet.workers[1])]


@pytest.mark.slow
def test_a_prefill_replica_refuses_its_decoders_pulls(start, send):
    fleet = start(PREFILL | {"internal_token": "known-to-this-one-alone"}, DECODE)
    send(fleet.router, prompts(4, 641), 2, at_once=1)
    finding = fleet.reports("kv_peers", "Degraded", "OctavoKVPeersUnreachable")
    assert finding["replicas"] == [replica_of(fleet.workers[1])]
    assert "The peer at 127.0.0.1:" in finding["evidence"]


@pytest.mark.slow
def test_the_link_is_too_slow_for_a_split(start, send):
    link = {"token_bytes": 1000, "link_rate": 1e6}
    fleet = start(PREFILL | link, DECODE | link)
    send(fleet.router, prompts(10, 641), 2, at_once=1)
    finding = fleet.reports("slow_link", "Could be faster", "OctavoSlowKVLink")
    assert finding["replicas"] == [replica_of(fleet.workers[0])]
    assert re.search(r"pulls the KV of [\d,]+ tokens", finding["evidence"])


@pytest.mark.slow
def test_workers_pile_onto_one_scheduler_after_a_start_that_is_no_fault(cluster, open_page):
    schedulers = [cluster.scheduler(), cluster.scheduler()]
    router = cluster.router(schedulers)
    prometheus = Prometheus(cluster, [router, *schedulers])
    prometheus.scraped()
    page = open_page(router)
    expect(page.get_by_role("status")).to_have_text("Starting")
    expect(page.locator("#findings")).to_contain_text("connected to 2 schedulers.")

    cluster.fake_worker(schedulers[0], b"", replicas=2)  # which know of no other
    summary = prometheus.wait_for_alert("OctavoUnevenSchedulers")
    assert summary == "One scheduler has 2 more replicas than another."
    expect(page.locator("[data-code=spread]")).to_contain_text(schedulers[0].grpc_address)
    [finding] = httpx2.get(f"{router.http_url}/doctor", timeout=60).json()["findings"]
    assert (finding["code"], len(finding["replicas"])) == ("spread", 2)


@pytest.mark.slow
def test_each_panel_of_the_grafana_board_gets_data_from_prometheus(start, keep_calling):
    fleet = start({"fail_on": FAILING_TOKEN, "host_blocks": 64})
    keep_calling(fleet.router, 1, PROMPT)
    keep_calling(fleet.router, 1, [FAILING_TOKEN])

    def answers(target):
        query = target["expr"].replace("$model", ".*").replace("$__rate_interval", "1m")
        return fleet.prometheus.query(query)

    for panel in json.loads(RULES.with_name("grafana-dashboard.json").read_text())["panels"]:
        wait_for(lambda panel=panel: any(list(map(answers, panel["targets"]))), panel["title"])
