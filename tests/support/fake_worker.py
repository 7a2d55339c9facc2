"""A worker process whose replicas are fakes. Their client of the scheduler is the real one."""

import argparse
import asyncio
import signal
import time
from concurrent.futures import Future
from dataclasses import replace
from itertools import repeat
from pathlib import Path

import uvloop

from gpu_worker.service.scheduler_client import SchedulerClient
from gpu_worker.service.serve import serve
from octavo_core.protocol.kv_transfer import Role
from octavo_core.protocol.pooling import Task
from octavo_core.runtime import logs
from octavo_core.runtime.probes import health_reply, serve_probes, termination
from octavo_core.settings.lora_modules import parse_lora_modules
from octavo_core.settings.peers import KVPortSettings, PeerSettings
from octavo_core.settings.service import DialSettings, RebalanceSettings, ServiceSettings
from octavo_core.settings.worker import WorkerSettings
from tests.support.fake_engine import FakeEngine, fake_spec
from tests.support.fake_images import image_limits
from tests.support.fake_kv import FakeKV
from tests.support.fake_pooling import FakeEncoder, pooling_spec

SPEC = {
    "name": str,
    "identity": str,
    "vocab_size": int,
    "block_size": int,
    "num_blocks": int,
    "max_model_len": int,
    "max_num_seqs": int,
    "max_num_batched_tokens": int,
    "spec_tokens": int,
    "snapshot_blocks": int,
    "role": Role,
    "windows": lambda text: tuple(int(each) or None for each in text.split(",")),  # 0 is full
}
ENGINE = {
    "step_seconds": float,
    "token_seconds": float,
    "max_plan_wait": float,
    "crash_on": int,
    "fail_on": int,
}
SERVICE = {
    "port": int,
    "grpc_port": int,
    "drain_timeout": float,
    "heartbeat_timeout": float,
    "step_timeout": float,
    "internal_token": str,
    "internal_tls_ca": str,
    "internal_tls_cert": str,
    "internal_tls_key": str,
    "log_level": str,
}
KV = {  # see `FakeKV`
    "host_blocks": int,
    "disk_path": str,
    "disk_blocks": int,
    "layout": str,
    "token_bytes": int,
    "link_rate": float,
}
KV_PORT = {"kv_serve": str, "kv_port": int, "kv_advertise_host": str}
REBALANCE = {"rebalance_interval": float}
LORA = {"max_loras": int, "max_cpu_loras": int}
LORA_LISTS = ("lora_modules", "allowed_lora_sources")


BROKEN = "the fake replica is broken"


class BreakableEngine(FakeEngine):
    """Fails every request while `broken`, as a model with NaN logits does. SIGUSR1 toggles it."""

    broken = False

    def launch(self, plan):
        step = super().launch(plan)
        if self.broken:
            step.output = replace(step.output, errors=dict.fromkeys(range(len(plan.rows)), BROKEN))
        return step

    @classmethod
    def toggle(cls, *_):
        cls.broken = not cls.broken


class TimerLoop:
    """A fake step loop: timers, so that one process can hold many replicas."""

    def __init__(self, engine):
        self.engine = engine
        self._last = None

    def submit(self, plan, report):
        self._last = asyncio.create_task(self._finish(self.engine.launch(plan), report, self._last))

    def abandon(self):
        """Nothing waits to be launched here, and nothing can be stuck."""
        (idle := Future()).set_result(None)
        return idle

    @staticmethod
    async def _finish(step, report, previous):
        await asyncio.sleep(max(0.0, step.ends - time.monotonic()))
        if previous:
            await previous
        report(step.output)


async def serve_many(engines, service, dial, rebalance, modules=None):
    stop = termination()
    clients = [SchedulerClient(TimerLoop(engine), service, dial, rebalance) for engine in engines]
    routes = {
        "/health": lambda: health_reply(all(client.attached for client in clients), "not attached")
    }
    with serve_probes(service.host, service.port, routes):
        running = asyncio.gather(*map(SchedulerClient.run, clients, engines, repeat(modules)))
        await stop.wait()
        for client in clients:
            client.drain()
        await running


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in (SPEC | ENGINE | SERVICE | KV | KV_PORT | REBALANCE | LORA).items():
        parser.add_argument("--" + name.replace("_", "-"), type=kind)
    for name in LORA_LISTS:
        parser.add_argument("--" + name.replace("_", "-"), action="append", default=[])
    parser.add_argument("--enable-lora", action="store_true", help="see fake_adapters.py")
    parser.add_argument("--images", action="store_true", help="see fake_images.py")
    parser.add_argument("--task", type=Task, help="embed or score; see fake_pooling.py")
    parser.add_argument("--scheduler-address", action="append", required=True)
    parser.add_argument("--bundle", type=Path, help="a tokenizer bundle; none serves ids only")
    parser.add_argument("--replicas", type=int, help="this many, on timers instead of a step loop")
    parser.add_argument("--no-check-kv", action="store_true")
    parser.add_argument("--reject-drafts", action="store_true", help="otherwise half are right")
    parser.add_argument("--fail-all", action="store_true", help="start broken")
    parser.add_argument("--kv", action=argparse.BooleanOptionalAction, help="have a KV connector")
    args = parser.parse_args()
    BreakableEngine.broken = args.fail_all
    signal.signal(signal.SIGUSR1, BreakableEngine.toggle)

    def given(names):
        return {name: getattr(args, name) for name in names if getattr(args, name) is not None}

    lists = {name: tuple(getattr(args, name)) for name in LORA_LISTS}
    lora = WorkerSettings(enable_lora=True, **given(LORA), **lists) if args.enable_lora else None
    modules = parse_lora_modules(args.lora_modules)

    def engine():
        bundle = args.bundle.read_bytes() if args.bundle else b""
        limits = given(SPEC) | (image_limits() if args.images else {})
        spec = fake_spec(bundle=bundle, max_loras=lora.max_loras if lora else 0, **limits)
        if args.task:
            spec = pooling_spec(spec, args.task)
            return FakeEncoder(spec, bundle, lambda: BreakableEngine.broken, **given(ENGINE))
        options = given(ENGINE) | ({"accept": lambda _: 0} if args.reject_drafts else {})
        options |= {"check_kv": not args.no_check_kv, "lora": lora, "kv": kv}
        return BreakableEngine(spec, bundle, **options)

    service = ServiceSettings(**given(SERVICE))
    dial = DialSettings(scheduler_address=tuple(args.scheduler_address))
    rebalance = RebalanceSettings(**given(REBALANCE))
    port = KVPortSettings(**given(KV_PORT))
    peers = PeerSettings(service=service, port=port, toward=dial.scheduler_address)
    has_kv = args.kv or args.role or given(KV | KV_PORT)
    kv = FakeKV(peers=peers, **given(KV)) if has_kv else None
    logs.configure("fake", service)
    if args.replicas:
        engines = [engine() for _ in range(args.replicas)]
        uvloop.run(serve_many(engines, service, dial, rebalance, modules))
    else:
        uvloop.run(serve(engine, service, dial, rebalance, lora_modules=modules))


if __name__ == "__main__":
    main()
