"""Findings about KV beyond a replica's pool: its disk tier, its peers, and the split of roles.

None of these fails a request. Each means that KV is computed which could have been loaded.
"""

import errno
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from octavo_core.protocol.kv_transfer import FAILED_RATE, KVRates, Role
from octavo_core.protocol.step_stats import ReplicaRecord
from router.diagnostics.finding import Finding, Severity, counted, listed
from router.diagnostics.rules import busy_seconds
from router.diagnostics.snapshot import FleetSnapshot
from router.routing.kv_costs import can_pull
from router.routing.split_rule import Outcome

# Pulls that fail, and prompts that a slow link keeps from being split, are reported from this
# number and these shares.
MIN_TIMES = 3
FAILED_SHARE = 0.25
UNSPLIT_SHARE = 0.5
# A peer that has left explains failed pulls for this long before the window too.
DEPARTED_SECONDS = 10.0

Pool = list[ReplicaRecord]  # those of one identity, between which a request may move


def check_kv_transfer(snapshot: FleetSnapshot) -> Iterator[Finding]:
    pools: defaultdict[tuple[str, str], Pool] = defaultdict(list)
    for replica in snapshot.replicas:
        if not replica.load.draining:
            pools[replica.spec.model.name, replica.spec.model.identity].append(replica)
    for (model, _), pool in pools.items():
        findings = [*_disk_faults(pool), *_damaged_blocks(pool), *_layouts(pool)]
        if not any(map(_pulls_nothing, pool)):  # which routers take for a slow link
            findings += _slow_link(pool, snapshot)
        if not snapshot.silent_schedulers:  # or the other side may only be out of sight
            namesakes = [r for (name, _), each in pools.items() if name == model for r in each]
            findings += _unpaired_roles(pool, {each.spec.role for each in namesakes})
        since = snapshot.seconds + DEPARTED_SECONDS
        if not any(each.model == model and each.age < since for each in snapshot.departures):
            findings += _failed_pulls(pool)
        yield from (replace(each, model=model) for each in findings)


def _ids(replicas: Pool) -> tuple[str, ...]:
    return tuple(each.spec.id for each in replicas)


def _disk_faults(pool: Pool) -> Iterator[Finding]:
    if not (faulty := [each for each in pool if each.kv.usage.disk_fault]):
        return
    stories = [f"{each.spec.id}: {each.kv.usage.disk_fault}" for each in faulty]
    no_room = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), os.strerror(errno.EFBIG)
    is_full = all(each.kv.usage.disk_fault.endswith(no_room) for each in faulty)  # after its rank
    yield Finding(
        code="kv_disk",
        severity=Severity.WARNING,
        title=f"The disk of the KV cache {'is full' if is_full else 'fails'}",
        evidence=f"{listed(stories)}. Prefixes that it cannot keep are computed again.",
        advice="Free some space, or give the tier no more than the disk has."
        if is_full
        else "Check the disk, and the folder's owner and permissions. The worker keeps trying.",
        flag="--kv-disk-size" if is_full else "--kv-disk-path",
        replicas=_ids(faulty),
        weight=0.4,
    )


def _damaged_blocks(pool: Pool) -> Iterator[Finding]:
    if found := [each for each in pool if each.kv.damaged_blocks]:
        blocks = counted(sum(each.kv.damaged_blocks for each in found), "block")
        yield Finding(
            code="kv_damaged",
            severity=Severity.WARNING,
            title="KV on disk is damaged",
            evidence=f"The checksum failed for {blocks}. Each was dropped.",
            advice="A few are normal after a loss of power. If more come, check the disk, and that "
            "nothing else writes to the folder.",
            flag="--kv-disk-path",
            replicas=_ids(found),
            weight=0.4,
        )


def _pulls_nothing(replica: ReplicaRecord) -> bool:
    """Whether all of its latest pulls have failed."""
    return 0 < (replica.load.kv_rates or KVRates()).peer <= FAILED_RATE


def _keeps_failing(replica: ReplicaRecord) -> bool:
    least = 1 if _pulls_nothing(replica) else MIN_TIMES  # routers then offer it only a few
    return replica.kv.failed_pulls >= max(least, FAILED_SHARE * replica.kv.pulls)


def _failed_pulls(pool: Pool) -> Iterator[Finding]:
    if not (failing := list(filter(_keeps_failing, pool))):
        return
    failed, pulls = sum(r.kv.failed_pulls for r in failing), sum(r.kv.pulls for r in failing)
    error = max(each.kv.peer_error for each in failing).removesuffix(".")
    if error:
        why, flag = error, "--kv-advertise-host"
        advice = "Every worker must reach the others' --kv-port at the address that they "
        advice += "advertise, with the same --internal-token and TLS authority."
    else:
        why, flag = "The peers said that they had it, and then sent none", "--kv-offloading-size"
        advice = "If their pools evict it meanwhile, give them a tier to keep it in. Otherwise "
        advice += "check their disks and the network's speed."
    yield Finding(
        code="kv_peers",
        severity=Severity.WARNING,
        title="Replicas cannot pull KV from their peers",
        evidence=f"{failed:,} of {counted(pulls, 'pull')} failed, and that KV was computed. {why}.",
        advice=advice,
        flag=flag,
        replicas=_ids(failing),
        weight=0.5,
    )


def _layouts(pool: Pool) -> Iterator[Finding]:
    alike: defaultdict[str, Pool] = defaultdict(list)
    for replica in pool:
        if kv := replica.spec.kv:
            alike[kv.layout].append(replica)
    if len(alike) < 2:
        return
    commonest, *others = sorted(alike.values(), key=len, reverse=True)
    odd = [replica for each in others for replica in each]
    flag, difference = _difference(commonest[0], odd[0])
    yield Finding(
        code="kv_layouts",
        severity=Severity.NOTICE,
        title="Replicas of one model cannot share their KV",
        evidence=f"They have {len(alike)} layouts, and a prefix is computed again between two. "
        f"{odd[0].spec.id} differs from {commonest[0].spec.id} in {difference}.",
        advice="Unless that is meant, give them the same release, flags and kind of device.",
        flag=flag,
        replicas=_ids(odd),
        weight=0.4,
    )


def _difference(one: ReplicaRecord, other: ReplicaRecord) -> tuple[str, str]:
    """A flag and some words. A layout is a digest, so this goes by what else their specs show.

    The types and the block size are part of the identity, so within a pool they are alike.
    """
    ours, theirs = one.spec, other.spec
    assert ours.kv and theirs.kv
    if ours.pp_size != theirs.pp_size:
        return "--pipeline-parallel-size", "its pipeline stages"
    if ours.kv.shards != theirs.kv.shards:
        return "--tensor-parallel-size", "the ranks that share a request's KV"
    if ours.draft_head != theirs.draft_head:
        return "--spec-method", "having a draft head"
    if ours.draft_head:
        return "--spec-model", "its draft head, its kernels or its release"
    return "--device", "its kernels or its release"


def _unpaired_roles(pool: Pool, roles: set[Role]) -> Iterator[Finding]:
    """`roles` are those of the model's replicas of every identity."""
    prefill = [each for each in pool if each.spec.role is Role.PREFILL]
    others = [each for each in pool if each.spec.role is not Role.PREFILL]
    decode = [each for each in others if each.spec.role is Role.DECODE]
    cut_off = [p for p in prefill if not any(can_pull(each.spec, p.spec) for each in others)]
    lacks_a_side = not others or (decode and not prefill)
    flag, value = "--role", None
    if lacks_a_side and Role.PREFILL in roles and len(roles) > 1:
        alone, flag = prefill or decode, "--kv-cache-dtype"
        evidence = "The other side serves another identity of the model, so no prompt is split."
        advice = "Give both the same weights, template, --dtype, --quantization and --block-size."
    elif decode and not prefill:
        alone, value = decode, "prefill"
        evidence = "No replica has --role prefill, so long prompts stall the decoders' streams."
        advice = "Start a prefill replica, or take --role off these."
    elif prefill and not others:
        alone, value = prefill, "decode"
        evidence = "Every replica has --role prefill, so they run the streams too."
        advice = "Start a decode replica, or take --role off these."
    elif alone := [each for each in cut_off if not each.spec.kv]:
        flag = "--enable-prefix-caching"
        evidence = "A prefill replica has no prefix cache, so no prompt is split to it."
        advice = "Turn prefix caching on at the schedulers."
    elif alone := [each for each in cut_off if not (each.spec.kv and each.spec.kv.addresses)]:
        flag, value = "--kv-serve", "on"
        evidence = "A prefill replica serves no KV, so no prompt is split to it."
        advice = "Let it serve. On a network it needs --internal-token too."
    elif alone := cut_off:
        evidence = "No decoder has a prefill replica's KV layout, so no prompt is split to it."
        advice = "Give both sides the same release, flags and kind of device, or take --role off."
    else:
        return
    yield _no_partner(alone, evidence, advice, flag, value)


def _no_partner(alone: Pool, evidence: str, advice: str, flag: str, value: str | None) -> Finding:
    return Finding(
        code="role_unpaired",
        severity=Severity.WARNING,
        title=f"A {alone[0].spec.role} replica has no partner",
        evidence=evidence,
        advice=advice,
        flag=flag,
        value=value,
        replicas=_ids(alone),
        weight=0.5,
    )


def _slow_link(pool: Pool, snapshot: FleetSnapshot) -> Iterator[Finding]:
    model = pool[0].spec.model.name
    outcomes = Counter(each.outcome for each in snapshot.long_prompts if each.model == model)
    unsplit = outcomes[Outcome.SLOW_LINK]
    prefill = [each for each in pool if each.spec.role is Role.PREFILL]
    if not prefill or unsplit < max(MIN_TIMES, UNSPLIT_SHARE * outcomes.total()):
        return
    span = sum(min(each.age_seconds, snapshot.seconds) for each in prefill)
    idle = max(0.0, 1 - sum(busy_seconds(each.summary) for each in prefill) / span)
    yield Finding(
        code="slow_link",
        title="The link is too slow for prefill replicas to help",
        evidence=f"{unsplit:,} of {counted(outcomes.total(), 'long prompt')} were not split, "
        f"because their KV would have come too late. Prefill replicas were idle for {idle:.0%} "
        f"of the time.{_rates(pool)}",
        advice="Let every replica do both jobs, or put the two sides on a faster network. A higher "
        "--split-patience splits more, and delays first tokens.",
        flag="--role",
        value="both",
        replicas=_ids(prefill),
        weight=unsplit / outcomes.total() * len(prefill) / len(pool),
    )


def _rates(pool: Pool) -> str:
    rates = [each.load.kv_rates or KVRates() for each in pool]
    pulled = min((each.peer for each in rates if each.peer), default=math.inf)
    computed = max(each.compute for each in rates)
    if pulled == math.inf or not computed:
        return ""
    return f" A second pulls the KV of {pulled:,.0f} tokens, or computes that of {computed:,.0f}."
