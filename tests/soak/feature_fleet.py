"""The soak's fleet of real workers with many features at once, and pooling models beside them.

Replies must be the same bit for bit. So the models are of native families, all replicas have one
layout and one thread, and a step encodes one image at most.
"""

import asyncio
import random
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, NamedTuple

from octavo_core.errors import ModelNotFound, Unavailable
from tests.soak.cases import EMBEDDER, RERANKER, Mix
from tests.soak.fleet import FAULTS, MODEL, SHORT_LENGTHS, Fleet
from tests.soak.traffic import ADMIN, CHANGING, FLOODING, Traffic
from tests.support.services import Cluster, Service


class Variant(NamedTuple):
    family: str
    config: dict
    flags: dict
    roles: tuple[str, ...] = ("both", "both")


_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
VARIANTS = {
    "windowed": Variant("gemma3", {}, {"kv_cache_dtype": "fp8", "num_gpu_blocks_override": 96}),
    "recurrent": Variant(
        "qwen3_5",
        _DELTA_NET,
        {"quantization": "int8", "spec_method": "mtp", "num_gpu_blocks_override": 128},
        ("decode", "prefill", "decode"),
    ),
    "two-ranks": Variant(
        "gemma3",
        {},
        {"tensor_parallel_size": 2, "spec_method": "ngram", "num_gpu_blocks_override": 96},
    ),
}
SIZES = {"num_hidden_layers": 2, "intermediate_size": 128, "max_position_embeddings": 1024}
# With a tower this heavy, a step's encoder budget is less than two images.
TOWER = {"intermediate_size": 4096}
LIMITS = {"max_num_seqs": 48, "max_num_batched_tokens": 256, "spec_tokens": 3}
LIMITS |= {"enable_lora": True, "max_loras": 2, "max_cpu_loras": 3, "max_lora_rank": 8}
LIMITS |= {"mm_processor_cache_gb": 0.001, "kv_offloading_size": 0.002, "kv_disk_size": 0.008}
ADAPTERS = {"tuned-0": 12, "tuned-1": 4, "tuned-2": 1}
VERSIONS = "first", "second"  # of `CHANGING`
KINDS = {"chat": 28, "text": 25, "long": 10, "grammar": 7, "n": 4, "logprobs": 8}
KINDS |= {"image": 5, "tool": 2, "embed": 7, "rerank": 4}
CHANGE_SECONDS, FLOOD_SECONDS, FLOOD_REQUESTS = 2, 60, 400


class FeatureFleet(Fleet):
    """The second scheduler drafts, lengthens plans and loads KV wherever it may.

    The last worker dials only that one. Under the first, so small a model all but stops pulling.
    """

    faults: ClassVar = [*FAULTS, ("kill", "embedder"), ("freeze", "embedder")]
    mix = Mix(KINDS, {MODEL: 80, CHANGING: 3} | ADAPTERS, SHORT_LENGTHS, document_words=30)
    salts = 8
    routing: ClassVar = {"split_min_tokens": 96}
    planning: ClassVar = {"max_queued_requests": 96, "max_plan_steps": 4}
    scheduler_modules = "octavo", "tests.combinations.steady_scheduler"
    holders: ClassVar = [*Fleet.holders, "bodies", "loads", "adapters", "images", "pooling"]

    def __init__(self, cluster: Cluster, variant: str) -> None:
        self._variant, self._adapters = VARIANTS[variant], cluster.folder / "adapters"
        super().__init__(cluster)
        self._start_pooling()
        self.events = [*Fleet.events, "restores", "pulls", "moves with KV", "tool calls"]
        self.events += ["adapter loads", "adapter unloads"]
        drafts = "spec_method" in self._variant.flags
        self.events += ["accepted drafts", "rejected drafts"] if drafts else ["multi-step plans"]
        self.counters = {
            "encoded images": ("encoded_images_total", {}),
            "encoder cache hits": ("encoder_cache_hits_total", {}),
            "adapters copied to slots": ("lora_slot_loads_total", {}),
            "shed requests": ("queue_refusals_total", {"reason": "shed"}),
            "refusals for a rate": ("request_failure_total", {"reason": "RateLimited"}),
        }
        if "prefill" in self._variant.roles:
            self.counters["splits"] = "long_prompts_total", {"outcome": "split"}

    def _start_workers(self) -> list[Service]:
        variant, model = self._variant, self._write_model()
        options = LIMITS | variant.flags | {"kv_disk_path": self.cluster.folder / "kv"}
        options["allowed_lora_sources"] = self._adapters
        options["lora_modules"] = [f"{name}={self._adapters / name}" for name in ADAPTERS]
        ranks = variant.flags.get("tensor_parallel_size", 1)
        dialled = [self.schedulers] * (len(variant.roles) - 1) + [self.schedulers[-1:]]
        return [
            self._start_worker(model, MODEL, own, role=role, **self._peering(ranks), **options)
            for role, own in zip(variant.roles, dialled, strict=True)
        ]

    def _write_model(self) -> Path:
        from tests.support.adapters import train_adapter  # these take seconds
        from tests.support.draft_heads import write_with_mtp
        from tests.support.vision_checkpoints import write_vision_checkpoint

        variant, folder = self._variant, self.cluster.folder / "model"
        config = SIZES | variant.config | {"vision": TOWER}
        if variant.flags.get("spec_method") == "mtp":
            write_with_mtp(folder, variant.family, write_vision_checkpoint, **config)
        else:
            write_vision_checkpoint(folder, variant.family, **config)
        training = {"texts": [list(range(20, 32))], "target_modules": r"(?!.*vis).*\.[qvo]_proj"}
        for seed, name in enumerate([*ADAPTERS, *VERSIONS]):
            train_adapter(folder, self._adapters / name, seed=seed, **training)
        return folder

    def _start_pooling(self) -> None:
        from tests.support.pooling_checkpoints import write_embedder, write_reranker

        folder, sizes = self.cluster.folder, {"num_hidden_layers": 1}
        embedder = write_embedder(folder / EMBEDDER, **sizes)
        self.targets["embedder"] = [self._start_worker(embedder, EMBEDDER) for _ in range(2)]
        self._start_worker(write_reranker(folder / RERANKER, **sizes), RERANKER)

    async def start(self, cases: int, chance: random.Random) -> Traffic:
        traffic = await super().start(cases, chance)
        for version in VERSIONS:
            await self._change_adapter(version)
            await traffic.learn(changing=True)
        return traffic

    async def do_chores(self, chance: random.Random) -> None:
        async def change_adapters() -> None:
            while True:
                await asyncio.sleep(chance.uniform(0, 2 * CHANGE_SECONDS))
                with suppress(Unavailable, ModelNotFound):
                    await self._change_adapter(chance.choice([*VERSIONS, ""]))

        async def flood() -> None:
            while True:
                await asyncio.sleep(FLOOD_SECONDS / 10)
                sends = [self.traffic.send(chance, FLOODING) for _ in range(FLOOD_REQUESTS)]
                await asyncio.gather(*sends)
                await asyncio.sleep(FLOOD_SECONDS)

        async with asyncio.TaskGroup() as group:
            group.create_task(change_adapters())
            group.create_task(flood())

    async def _change_adapter(self, version: str) -> None:
        """No version unloads it."""
        admin = self.traffic.routers[0].clients.grpc[ADMIN]
        if version:
            await admin.load_lora_adapter(CHANGING, self._adapters / version, load_inplace=True)
        else:
            await admin.unload_lora_adapter(CHANGING)
        self.traffic.events["adapter loads" if version else "adapter unloads"] += 1
