"""Flags of the scheduler."""

from dataclasses import dataclass
from typing import Literal

from octavo_core.settings.flags import Settings, flag

MAX_PLANS_IN_FLIGHT = 8


@dataclass(frozen=True, kw_only=True)
class PlannerSettings(Settings):
    """These also apply to `LLM`, but for the last."""

    scheduling_policy: Literal["fcfs", "priority"] = flag(
        "fcfs", "Serve an API key's requests in order of arrival, or by their priority first."
    )
    priority_aging_seconds: float = flag(
        10.0, "A request that has waited this long may go ahead of more urgent ones.", above=0
    )
    plan_window: int | None = flag(
        None,
        "Plans that a replica may have in flight. By default 2, or more to cover the round trip.",
        least=1,
        most=MAX_PLANS_IN_FLIGHT,
    )
    max_plan_steps: int = flag(
        32, "Decode steps that one plan may cover, as far as they fit in 3 ms.", least=1, most=64
    )
    enable_prefix_caching: bool = flag(True, "Reuse the KV of prefixes computed before.")
    max_queued_requests: int = flag(4096, "Requests that may wait for one replica.", least=1)
    max_queued_tokens: int = flag(
        4_000_000, "Prompt tokens that may wait for one replica.", least=1
    )
    max_image_memory: int = flag(
        1024, "MiB of image files that a scheduler holds for its open requests.", least=1
    )
