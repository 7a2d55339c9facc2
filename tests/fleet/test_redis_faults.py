"""A real Redis that answers but will not do its work, in a scheduler's and a router's metrics."""

import re
from contextlib import suppress

import httpx2
import pytest
import redis

from tests.support.services import free_port, wait_for


def faults(service):
    """The reasons that are at 1, or None while there is no such metric."""
    with suppress(httpx2.TransportError):
        text = httpx2.get(f"{service.http_url}/metrics", trust_env=False, verify=False).text
        if found := re.findall(r'^octavo:redis_fault\{reason="(\w+)"\} (\S+)', text, re.M):
            return [reason for reason, value in found if float(value)]
    return None


@pytest.mark.slow
def test_each_fault_shows_under_its_reason_and_clears(cluster):
    store = cluster.redis().ready()
    with redis.Redis(port=store.port, host="127.0.0.1") as admin:
        admin.execute_command(*["ACL", "SETUSER", "octavo", "on", ">s3cret", "~*", "+@all"])
        url = store.url.replace("//", "//octavo:s3cret@")
        scheduler = cluster.scheduler(redis_url=url)
        services = scheduler, cluster.router(scheduler, redis_url=url)

        def expect(*reasons):
            wait_for(lambda: all(faults(each) == list(reasons) for each in services), str(reasons))

        wait_for(lambda: all("Redis is reachable" in each.log for each in services))
        for reason, cause, cure in [
            ("read_only", f"REPLICAOF 127.0.0.1 {free_port()}", "REPLICAOF NO ONE"),
            ("denied", "ACL SETUSER octavo -time", "ACL SETUSER octavo +time"),
            ("full", "CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
        ]:
            admin.execute_command(*cause.split())
            expect(reason)
            admin.execute_command(*cure.split())
        expect()
        assert admin.dbsize() == 0
    store.kill()
    expect("unreachable")
    assert not any("s3cret" in each.log for each in services)


@pytest.mark.slow
def test_a_redis_cluster_that_is_down_is_a_fault(cluster):
    store = cluster.redis("--cluster-enabled", "yes", "--cluster-port", str(free_port())).ready()
    scheduler = cluster.scheduler(redis_url=store.url)
    services = scheduler, cluster.router(scheduler, redis_url=store.url)
    wait_for(lambda: all(faults(each) == ["error"] for each in services))
