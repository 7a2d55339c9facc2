"""Refuses a plan whose numbers lie outside the replica's memory.

Kernels make addresses of them unchecked, and a GPU checks an index only by ending the process.
"""

from octavo_core.protocol.plan import MAX_PLAN_STEPS, Plan
from octavo_core.protocol.replica import ReplicaSpec


def check_plan(plan: Plan, spec: ReplicaSpec) -> None:
    if plan.steps > MAX_PLAN_STEPS:
        raise ValueError(f"Plan {plan.number} has more than {MAX_PLAN_STEPS} steps")
    _check_state_copies(plan, spec)
    slots = [load.slot for load in plan.adapter_loads]
    slots += [new.adapter_slot for new in plan.new_requests if new.adapter_slot is not None]
    if slots and not 0 <= min(slots) <= max(slots) < spec.max_loras:
        raise ValueError(f"Plan {plan.number} names an adapter slot beyond the {spec.max_loras}")
    limits = [(plan.block_ids, spec.num_blocks, "block")]
    for changes in plan.kv_changes:
        named = [changes.evicted, changes.cached, *(load.entries for load in changes.loads)]
        limits += [(entries.block_ids, spec.num_blocks, "block") for entries in named]
    limits += [(new.token_ids, spec.model.vocab_size, "token") for new in plan.new_requests]
    for ids, limit, kind in limits:
        if len(ids) and not 0 <= ids.min() <= ids.max() < limit:
            raise ValueError(f"Plan {plan.number} holds a {kind} id that is not below {limit}")


def _check_state_copies(plan: Plan, spec: ReplicaSpec) -> None:
    for copy in (*plan.restores, *plan.saves):
        ids = copy.block_ids
        if len(ids) != spec.snapshot_blocks or ((ids < 0) | (ids >= spec.num_blocks)).any():
            raise ValueError(
                f"Plan {plan.number} holds a snapshot that is not {spec.snapshot_blocks} blocks "
                f"with ids below {spec.num_blocks}"
            )
        if not (0 <= copy.row < spec.max_num_seqs and 0 <= copy.step < plan.steps):
            raise ValueError(f"Plan {plan.number} copies state at a row or step that it lacks")
