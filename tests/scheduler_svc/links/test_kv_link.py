"""The scheduler with a replica that reports its KV. Time and results are fed by hand."""

from dataclasses import replace

import numpy as np
import pytest

from octavo_core.protocol import codec
from octavo_core.protocol.kv_transfer import (
    NO_ENTRIES,
    KVHoldings,
    KVLoaded,
    KVReport,
    KVSpec,
    Tier,
)
from octavo_core.protocol.request import End
from scheduler_svc.links.kv_link import LOAD_OVERRUN_SECONDS, QUERY_SECONDS
from scheduler_svc.scheduler import HANDOVER_SECONDS
from tests.scheduler_svc.bench import Bench, heard

KV = KVSpec(layout="fake", block_bytes=1)
LAST_PART = KVReport(inventory=[NO_ENTRIES])
PART = replace(LAST_PART, more_inventory=True)


def bench_with_a_request(kv=KV):
    bench = Bench(kv=kv)
    router = bench.scheduler.connect()
    return bench, router, bench.submit(router, 1, [1] * 9, 50)


async def test_no_plan_is_made_before_the_last_part_of_the_inventory_however_long_that_takes():
    bench, router, expected = bench_with_a_request()
    for part in (PART, PART, LAST_PART):
        bench.wait(15)
        assert not bench.replica.planner.in_flight
        bench.scheduler.report_kv(bench.replica, part)
    bench.wait(15)
    await bench.run()
    assert await heard(router) == ({1: expected}, {1: End.LENGTH})


async def test_a_replica_whose_inventory_stops_coming_is_lost_and_its_requests_move():
    bench, router, _ = bench_with_a_request()
    bench.scheduler.report_kv(bench.replica, PART)
    bench.wait(21)
    assert "--step-timeout" in bench.scheduler.departures.read()[0].reason
    assert (await heard(router))[1] == {1: End.MOVED}


async def test_after_a_part_that_cannot_be_true_plans_start_and_the_rest_is_ignored(caplog):
    bench, router, expected = bench_with_a_request()
    bench.scheduler.report_kv(bench.replica, replace(PART, inventory=[NO_ENTRIES] * 2))
    assert bench.replica.planner.in_flight
    bench.scheduler.report_kv(bench.replica, LAST_PART)
    await bench.run()
    assert (await heard(router))[0] == {1: expected}
    assert "inventory of replica fake: it has 2 of 1 attention ranks" in caplog.text


def bench_with_a_query():
    bench, router, expected = bench_with_a_request(replace(KV, host_blocks=8))
    bench.scheduler.report_kv(bench.replica, LAST_PART)
    return bench, router, expected


def answer(bench):
    tiers = np.uint8([Tier.HOST] * 2 + [Tier.NONE] * 2)
    bench.scheduler.report_kv(bench.replica, KVReport(holdings=[KVHoldings(id=0, tiers=tiers)]))


async def test_a_prefix_is_computed_if_its_query_is_not_answered_and_a_late_answer_is_ignored():
    bench, router, expected = bench_with_a_query()
    bench.wait(QUERY_SECONDS)
    assert not bench.replica.planner.in_flight
    bench.wait(1)
    answer(bench)
    await bench.run()
    assert await heard(router) == ({1: expected}, {1: End.LENGTH})


@pytest.mark.parametrize("load_ends", [False, True])
async def test_a_replica_is_lost_if_a_load_outlasts_its_deadline_counted_from_its_plan(load_ends):
    bench, router, _ = bench_with_a_query()
    answer(bench)
    plan = codec.decode_plan(await anext(bench.plans))
    (load,) = plan.kv_changes[0].loads
    bench.wait(15)
    bench.scheduler.complete(bench.replica, bench.rig.engine.launch(plan).output, 0.0)
    bench.wait(load.seconds + LOAD_OVERRUN_SECONDS + 20)
    assert bench.scheduler.replicas
    if load_ends:
        loaded = KVLoaded(id=load.id, sources=np.zeros(2, np.uint8), seconds=1.0)
        bench.scheduler.report_kv(bench.replica, KVReport(loaded=[loaded]))
        await bench.run()
    bench.wait(1)
    assert bool(bench.scheduler.replicas) == load_ends
    assert (await heard(router))[1] == {1: End.LENGTH if load_ends else End.MOVED}


async def test_requests_move_only_once_the_replica_has_run_the_plans_that_name_their_kv():
    bench, router, expected = bench_with_a_request()
    bench.scheduler.report_kv(bench.replica, LAST_PART)
    bench.scheduler.drain(bench.replica, 0)
    assert router.placements
    await bench.run()
    tokens, ends = await heard(router)
    assert ends == {1: End.MOVED} and 0 < len(tokens[1]) < len(expected)


async def test_a_step_that_never_ends_holds_up_a_handover_only_for_a_moment():
    bench, router, _ = bench_with_a_request()
    bench.scheduler.report_kv(bench.replica, LAST_PART)
    bench.scheduler.drain(bench.replica, 0)
    bench.scheduler.tick(HANDOVER_SECONDS)
    assert (await heard(router))[1] == {1: End.MOVED}
