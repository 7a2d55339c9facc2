"""An API key's queue, for each value of `--scheduling-policy`."""

from collections.abc import Callable

from octavo_core.settings.scheduler import PlannerSettings
from scheduler_svc.core.queues.fcfs import FCFSQueue
from scheduler_svc.core.queues.priority import PriorityQueue
from scheduler_svc.core.queues.request_queue import RequestQueue

POLICIES: dict[str, Callable[[PlannerSettings], RequestQueue]] = {
    "fcfs": lambda settings: FCFSQueue(),
    "priority": lambda settings: PriorityQueue(settings.priority_aging_seconds),
}
