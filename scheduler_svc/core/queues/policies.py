"""The queue for each value of `--scheduling-policy`."""

from collections.abc import Callable

from octavo_core.settings.scheduler import PlannerSettings
from scheduler_svc.core.queues.fcfs import FCFSQueue
from scheduler_svc.core.queues.limits import QueueLimits
from scheduler_svc.core.queues.priority import PriorityQueue
from scheduler_svc.core.queues.request_queue import RequestQueue

POLICIES: dict[str, Callable[[QueueLimits], RequestQueue]] = {
    "fcfs": FCFSQueue,
    "priority": PriorityQueue,
}


def make_queue(settings: PlannerSettings) -> RequestQueue:
    limits = QueueLimits(settings.max_queued_requests, settings.max_queued_tokens)
    return POLICIES[settings.scheduling_policy](limits)
