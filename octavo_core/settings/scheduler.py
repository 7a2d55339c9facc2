"""Flags of the scheduler."""

from dataclasses import dataclass
from typing import Literal

from octavo_core.settings.flags import Settings, flag


@dataclass(frozen=True, kw_only=True)
class PlannerSettings(Settings):
    """These also apply to `LLM`."""

    scheduling_policy: Literal["fcfs", "priority"] = flag(
        "fcfs", "Serve in order of arrival, or by each request's priority first."
    )
    plan_window: int = flag(2, "Plans that a replica may have in flight.", least=1, most=8)
    enable_prefix_caching: bool = flag(True, "Reuse the KV of prefixes computed before.")
    max_queued_requests: int = flag(4096, "Requests that may wait for one replica.", least=1)
    max_queued_tokens: int = flag(
        4_000_000, "Prompt tokens that may wait for one replica.", least=1
    )
