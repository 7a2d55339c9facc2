"""KV in and out of replicas of several real ranks. Tokens are held to transformers' own."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from queue import Empty, Queue
from unittest.mock import Mock

import numpy as np
import pytest

from gpu_worker.kv_connector.entries import Entry, Key, pack
from gpu_worker.multiproc.kv_calls import RankConnectors
from gpu_worker.multiproc.launch import follow, start_engine
from gpu_worker.multiproc.node import ReplicaBroken
from gpu_worker.runner.dummy_plan import dummy_plan
from octavo import LLM, SamplingParams
from octavo_core.pb.ranks_pb2 import RankMessage
from octavo_core.protocol import codec
from octavo_core.protocol.hashing import cache_root, hash_blocks
from octavo_core.protocol.kv_transfer import Handover, KVReport, KVSource
from octavo_core.protocol.request import Request, Sampling
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.peers import PeerSettings
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.service import ServiceSettings
from octavo_core.settings.worker import WorkerSettings
from scheduler_svc.core.planner import Planner
from tests.support.checkpoints import greedy, reference_model, write_checkpoint
from tests.support.driving import random_prompts
from tests.support.replicas import WORKER, rank_processes, start
from tests.support.services import PATIENCE, free_port

SMALL = {"num_gpu_blocks_override": 40, "max_num_seqs": 2, "max_model_len": 100}
SMALL |= {"kernel_check": "off"}
LAYOUTS = {
    "tensor": ("gemma3", {"tensor": 2}),
    # It is recurrent, and its second stage has no paged layer.
    "pipeline": ("qwen3_next", {"stages": 2, "num_gpu_blocks_override": 400}),
}
TWO_ATTENTION_RANKS = {"data_parallel_attention_size": 2}
PROMPTS = random_prompts([65, 66, 67])
MISS = 0, 0, 0
OTHERS = random_prompts([90] * 12, seed=1)  # which fill the pool


class Scheduler:
    """The real planner on one replica, which loads whatever it can."""

    def __init__(self, engine):
        self.engine, self._reports, self._requests = engine, Queue(), 0
        self._planner = Planner(engine.spec, PlannerSettings())
        self._planner.loader.rates.loaded = lambda *_: None  # a tier that is never measured wins
        engine.kv_connector.attach(self._reports.put)
        assert not self._planner.adopt(self._reports.get_nowait().inventory)

    def generate(self, prompts, source=None):
        """For each: its tokens, and how many of its prompt were cached, restored and pulled."""
        model, requests = self.engine.spec.model, []
        root = cache_root(model.identity)
        for prompt in prompts:
            self._requests += 1
            request = Request(
                id=self._requests,
                prompt=np.array(prompt, np.int32),
                sampling=Sampling(max_tokens=4, logprobs=2),
                cache_root=root,
                prompt_hashes=hash_blocks(root, prompt, model.block_size),
                kv_source=source,
            )
            self._planner.submit([request])
            requests.append(request.id)
        tokens, hits = {each: [] for each in requests}, {}
        while not self._planner.idle:
            self._step()
            for each in self._planner.take_updates():
                tokens[each.request_id] += each.token_ids
                counts = each.cached_tokens, each.restored_tokens, each.transferred_tokens
                if each.cached_tokens is not None:
                    hits.setdefault(each.request_id, counts)
        return list(tokens.values()), [hits[each] for each in requests]

    def await_disk(self):
        """Until every shard has something on its disk."""
        while not (
            (report := self._reports.get(timeout=PATIENCE)).usage and report.usage.disk_blocks
        ):
            pass
        self._planner.take_kv_report(report)

    def _step(self):
        steps = [self.engine.launch(plan) for plan in iter(self._planner.plan, None)]
        for query in self._planner.take_kv_queries():
            self.engine.kv_connector.ask(query)
        for step in steps:
            self._planner.complete(step.result())
        with suppress(Empty):
            while True:
                self._planner.take_kv_report(self._reports.get(timeout=0 if steps else 0.01))


def source_of(engine):
    return KVSource(replica_id="a", addresses=engine.spec.kv.addresses, handover=Handover.MOVE)


def model(folder, family):
    reference = reference_model(write_checkpoint(folder, family))
    return folder, [greedy(reference, prompt, 4) for prompt in PROMPTS]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_prefix_comes_from_the_pool_host_memory_a_like_peer_and_the_disk(tmp_path, layout):
    family, settings = LAYOUTS[layout]
    folder, expected = model(tmp_path / "model", family)
    served = SMALL | settings | {"peers": PeerSettings(), "kv_disk_path": str(tmp_path / "kv")}

    def hits(scheduler, place, source=None):
        [tokens], [counts] = scheduler.generate([PROMPTS[place]], source)
        assert tokens == expected[place]
        return counts

    with closing(start(folder, **served, kv_offloading_size=0.05)) as first:
        shards, scheduler = sorted(tmp_path.rglob("*.blocks")), Scheduler(first)
        assert hits(scheduler, 0) == MISS
        hit, _, _ = hits(scheduler, 0)
        assert hit >= 56
        scheduler = Scheduler(first)  # another, which learns of the pool from the ranks
        assert [hits(scheduler, place) for place in range(3)] == [(hit, 0, 0), MISS, MISS]
        scheduler.generate(OTHERS)
        assert [hits(scheduler, place) for place in range(2)] == [(hit, hit, 0)] * 2

        with closing(start(folder, **served | {"tensor": 1, "stages": 1})) as unlike:
            assert unlike.spec.kv.layout != first.spec.kv.layout
            assert hits(Scheduler(unlike), 0, source_of(first)) == MISS

        with closing(start(folder, **served)) as second:
            scheduler = Scheduler(second)
            assert hits(scheduler, 0, source_of(first)) == (hit, 0, hit)
            first.kv_connector.leave(PATIENCE, awaits_peers=False)
            scheduler.await_disk()  # as in a rolling restart
            assert hits(scheduler, 1) == (hit, hit, 0)

    with closing(start(folder, **served)) as restarted:
        scheduler = Scheduler(restarted)
        assert hits(scheduler, 0) == (hit, hit, 0)
        _, one = shards
        one.write_bytes(bytes(one.stat().st_size))  # the other shard's part is whole
        assert hits(scheduler, 2) == MISS


@pytest.mark.slow
def test_attention_ranks_on_two_nodes_serve_only_peers_with_the_token(tmp_path):
    folder, expected = model(tmp_path / "model", "mixtral")
    prompts, expected = PROMPTS[:2], expected[:2]
    layout = TWO_ATTENTION_RANKS | {"nnodes": 2, "master_port": free_port(), "rank_timeout": 60}
    service = ServiceSettings(internal_token="a secret of the fleet")
    peers = PeerSettings(service=service)

    def node(number):
        worker = WorkerSettings(**WORKER | SMALL, kv_disk_path=str(tmp_path / f"kv{number}"))
        return str(folder), worker, ParallelSettings(**layout, node_rank=number), service

    with ThreadPoolExecutor() as pool:
        follower = pool.submit(follow, *node(1), lambda: None, Future(), peers)
        with closing(start_engine(*node(0), peers=peers)) as replica:
            assert len(set(replica.spec.kv.addresses)) == 2
            assert not any(
                "secret" in " ".join(each.cmdline()) for each in rank_processes().values()
            )
            Scheduler(replica).generate(prompts)  # one on each
            for settings, hit in (peers, (64, 0, 64)), (PeerSettings(), MISS):
                with closing(start(folder, **SMALL, peers=settings)) as alone:
                    made = Scheduler(alone).generate(prompts, source_of(replica))
                    assert made == (expected, [hit] * 2)
            replica.kv_connector.leave(PATIENCE, awaits_peers=False)
        follower.result()
    for number in range(2):
        [blocks] = (tmp_path / f"kv{number}").rglob("*.blocks")
        assert blocks.stat().st_size == 17 * replica.spec.kv.block_bytes


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}])
def test_attention_ranks_restore_after_a_restart_and_a_death_amid_a_load_is_an_error(
    tmp_path, more
):
    folder, expected = model(tmp_path / "model", "mixtral")
    settings = WORKER | SMALL | TWO_ATTENTION_RANKS | more | {"rank_timeout": 60}
    settings |= {"kv_offloading_size": 0.05, "kv_disk_path": tmp_path / "kv"}

    def generate(llm, prompts):
        llm._loop._planner.loader.rates.loaded = lambda *_: None
        results = llm.generate(prompts, SamplingParams(max_tokens=4, temperature=0), use_tqdm=False)
        return [(list(each.outputs[0].token_ids), each.num_cached_tokens) for each in results]

    with LLM(str(folder), **settings) as llm:
        generate(llm, PROMPTS)
        generate(llm, OTHERS)
        assert generate(llm, PROMPTS) == [(tokens, 64) for tokens in expected]
    with LLM(str(folder), **settings) as llm:
        for prompt, tokens in zip(PROMPTS[::-1], expected[::-1], strict=True):  # whoever has it
            assert generate(llm, [prompt]) == [(tokens, 64)]
        ranks = rank_processes()
        kill_amid_a_load(llm._loop._engine, ranks)
        with pytest.raises(ReplicaBroken, match="has died"):
            generate(llm, OTHERS[:1])
        assert not any(each.is_running() for each in ranks.values())


def kill_amid_a_load(engine, ranks):
    """A rank that is given the next load is frozen until it has been sent, and then killed."""
    launch = engine.launch

    def launch_and_kill(plan):
        if not (loading := [each.attention_rank for each in plan.kv_changes if each.loads]):
            return launch(plan)
        rank = ranks[engine.kv_connector._shards[loading[0]][-1]]
        rank.suspend()
        step = launch(plan)
        rank.kill()
        return step

    engine.launch = launch_and_kill


def answering(*answers):
    """Connectors whose ranks are fakes, each of which meets any call with one message."""
    channels = {rank: Mock() for rank in range(len(answers))}
    connectors = RankConnectors(channels, [list(channels)], snapshot_blocks=0)
    for channel, answer in zip(channels.values(), answers, strict=True):
        channel.send = lambda _, channel=channel, answer=answer: connectors.take(channel, answer)
    return connectors


def holding(*block_ids):
    entries = pack([Entry(Key(0, bytes([each])), 1, [each]) for each in block_ids])
    report = codec.encode_kv_report(KVReport(inventory=[entries]))
    return RankMessage(kv_report=report.SerializeToString())


def test_the_first_plan_drops_what_only_some_shards_have(tiny_runner):
    connectors, reports = answering(holding(3, 5), holding(5)), []
    connectors.attach(reports.append)
    assert reports[0].inventory[0].block_ids.tolist() == [5]
    plan = dummy_plan(tiny_runner.spec, Sampling(max_tokens=1), [0], counts=[1])
    assert [each.dropped.tolist() for each in connectors.amend(plan).kv_changes] == [[3]]
    assert connectors.amend(plan) is plan


@pytest.mark.timeout(PATIENCE)
def test_nothing_waits_for_a_rank_that_is_lost():
    connectors, reports = answering(holding(5), RankMessage(lost="has died")), []
    connectors.attach(reports.append)
    connectors.leave(2 * PATIENCE, awaits_peers=True)
    assert reports == []
