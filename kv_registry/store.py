"""How the index lies in Redis, and the scripts that read and change it.

    octavo:p:<prefix>   set          the holders of this prefix
    octavo:r:<holder>   set          the prefixes of this holder
    octavo:leases       sorted set   holder -> when its entries lapse, on Redis's clock

A *holder* is one tier of one replica. For the device it is written as the replica's id, and a
prefix as its block hash. Below that they are `<id>/host` or `<id>/disk`, and `<hash>+`. So many
disks never crowd a device out of an answer, and a release that knows no tiers can share the index:
it reads only the devices' entries, and sweeps them all.

Every write renews its holder's lease, and any scheduler sweeps away the entries of a holder whose
lease has run out. So the index never outgrows the caches of the live replicas, even when their
scheduler is killed. Hashes travel joined into one argument, because redis-py spends more time on
each argument than Redis spends on each key.
"""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from kv_registry.faults import Fault, Reason
from octavo_core.errors import StartupError
from octavo_core.protocol.hashing import HASH_BYTES
from octavo_core.protocol.kv_transfer import Tier

logger = logging.getLogger(__name__)

COMMAND_SECONDS = 2.0
CHECK_SECONDS = 1.0
# A name is looked up only on connecting, and a server that it has left may show no sign of that.
RECONNECT_SECONDS = 30.0
# The most hashes that one script touches. Look-ups wait while a script runs.
BATCH = 500
# Of a prefix that hundreds of replicas hold, a random few are choice enough.
MAX_HOLDERS = 16

_LOWER = b"+"  # after the hash of a prefix in a lower tier

_NOW = "local now = tonumber(redis.call('TIME')[1])"

# ARGV: holder, lease seconds, hashes stored, hashes evicted, what follows each hash.
_WRITE = f"""
{_NOW}
local holder, own = ARGV[1], 'octavo:r:' .. ARGV[1]
local lease = tonumber(redis.call('ZSCORE', 'octavo:leases', holder)) or 0
-- A full Redis judges a script by its first write, and must let one through that only removes.
if ARGV[3] == '' and ARGV[4] ~= '' then
    redis.call('SREM', own, ARGV[4]:sub(1, {HASH_BYTES}) .. ARGV[5])
end
redis.call('ZADD', 'octavo:leases', now + ARGV[2], holder)
for command, hashes in pairs({{SADD = ARGV[3], SREM = ARGV[4]}}) do
    for i = 1, #hashes, {HASH_BYTES} do
        local prefix = hashes:sub(i, i + {HASH_BYTES - 1}) .. ARGV[5]
        redis.call(command, 'octavo:p:' .. prefix, holder)
        redis.call(command, own, prefix)
    end
end
return lease > now and 1 or 0
"""

_SWEEP = f"""
{_NOW}
local holder = redis.call('ZRANGE', 'octavo:leases', 0, now, 'BYSCORE', 'LIMIT', 0, 1)[1]
if not holder then return 0 end
local prefixes = redis.call('SPOP', 'octavo:r:' .. holder, {BATCH})
for _, prefix in ipairs(prefixes) do redis.call('SREM', 'octavo:p:' .. prefix, holder) end
if #prefixes < {BATCH} then redis.call('ZREM', 'octavo:leases', holder) end
return 1
"""

# ARGV: for each search, the hashes of a prompt's indexed prefixes, deepest first, and then once
# what follows each.
_FIND = f"""
local answers = {{}}
for search, hashes in ipairs(ARGV) do
    local holders, count, last = {{}}, 0, #hashes - #hashes % {HASH_BYTES}
    local suffix = hashes:sub(last + 1)
    for i = 1, last, {HASH_BYTES} do
        local key = 'octavo:p:' .. hashes:sub(i, i + {HASH_BYTES - 1}) .. suffix
        for _, holder in ipairs(redis.call('SRANDMEMBER', key, {MAX_HOLDERS})) do
            if not holders[holder] then
                holders[holder], count = (i - 1) / {HASH_BYTES}, count + 1
            end
        end
        if count >= {MAX_HOLDERS} then break end
    end
    answers[search] = cjson.encode(holders)
end
return '[' .. table.concat(answers, ',') .. ']'
"""

# Every command of the other scripts, to no effect. Redis minds its memory only at the first write.
_CHECK = f"""
{_NOW}
redis.call('ZADD', 'octavo:leases', 'XX', 0, '')
redis.call('ZSCORE', 'octavo:leases', '')
redis.call('ZRANGE', 'octavo:leases', 0, 0)
redis.call('ZREM', 'octavo:leases', '')
redis.call('SRANDMEMBER', 'octavo:p:', 1)
redis.call('SREM', 'octavo:p:', '')
redis.call('SADD', 'octavo:r:', '')
redis.call('SPOP', 'octavo:r:', 1)
redis.call('SSCAN', 'octavo:r:', 0)
"""


class Holder(NamedTuple):
    replica_id: str
    tier: Tier = Tier.DEVICE

    @property
    def name(self) -> str:
        is_lower = self.tier is not Tier.DEVICE
        return f"{self.replica_id}/{self.tier.name.lower()}" if is_lower else self.replica_id


class Search(NamedTuple):
    hashes: Sequence[bytes]
    lower_tiers: bool  # in place of the devices


class Store:
    """One client of the index. Its coroutines never retry, and may raise any exception: redis-py
    lets through those of its transport, and of parsing whatever the other end sent."""

    def __init__(self, url: str) -> None:
        try:
            client: Any = Redis.from_url(
                url,
                socket_timeout=None,  # see `_promptly`
                socket_connect_timeout=COMMAND_SECONDS,
                retry=Retry(NoBackoff(), 0),
            )
            # An unknown option in the URL would otherwise surface at the first command.
            client.connection_pool.make_connection()
        except (ValueError, TypeError, RedisError):
            # The cause may quote the URL, and with it the password.
            raise StartupError(
                "--redis-url must look like redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], "
                "or rediss:// for TLS, with only options that redis-py knows."
            ) from None
        self._redis = client
        self._write = client.register_script(_WRITE)
        self._sweep = client.register_script(_SWEEP)
        self._find = client.register_script(_FIND)
        self._check = client.register_script(_CHECK)
        self.reachable: bool | None = None  # None until the first attempt has ended
        self._failure: Fault | None = None  # of the last attempt
        self._refusal: Fault | None = None  # of the last check
        self._check_at = 0.0
        self._connected_at = time.monotonic()

    @property
    def fault(self) -> Fault | None:
        return self._failure or self._refusal

    async def write(
        self, holder: Holder, lease_seconds: int, stored: Iterable[bytes], evicted: Iterable[bytes]
    ) -> bool:
        """Apply changes and renew the lease. False means that earlier entries may be missing."""
        suffix = b"" if holder.tier is Tier.DEVICE else _LOWER
        arguments = [holder.name, lease_seconds, b"".join(stored), b"".join(evicted), suffix]
        return bool(await _promptly(self._write(args=arguments)))

    async def entries(self, holder: Holder) -> AsyncIterator[list[bytes]]:
        """The hashes that the index has for a holder, in batches. Some may come twice."""
        key, cursor = f"octavo:r:{holder.name}", None
        while cursor != 0:
            cursor, batch = await _promptly(self._redis.sscan(key, cursor or 0, count=BATCH))
            yield [prefix[:HASH_BYTES] for prefix in batch]

    async def end_lease(self, holder: Holder) -> None:
        await _promptly(self._redis.zadd("octavo:leases", {holder.name: 0}, xx=True))

    async def sweep(self) -> bool:
        """Remove one batch of lapsed entries. False when there were none."""
        return bool(await _promptly(self._sweep()))

    async def find(self, searches: Sequence[Search]) -> list[dict[str, int]]:
        """For each search: a holder's name -> the position of the first hash that it holds."""
        arguments = [b"".join(hashes) + (_LOWER if lower else b"") for hashes, lower in searches]
        answers: list[dict[str, int]] = json.loads(await _promptly(self._find(args=arguments)))
        return answers

    async def check(self) -> None:
        """Now and then, learn whether Redis would take every command. It never raises.

        Look-ups still work on a server that is read-only or full, so they cannot tell.
        """
        if (now := time.monotonic()) < self._check_at:
            return
        self._check_at = now + CHECK_SECONDS
        before = self._refusal
        try:
            await _promptly(self._check())
        except Exception as error:
            self._refusal = Fault.of(error)
            if before is None:
                logger.warning("Redis takes no entries, so the index is out of date: %s", error)
        else:
            self._refusal = None
            if before is not None:
                logger.info("Redis takes entries again.")
        await self._reconnect_if_due()

    def note_success(self) -> None:
        if not self.reachable:
            logger.info("Redis is reachable.")
        self.reachable, self._failure = True, None

    async def note_failure(self, error: Exception) -> None:
        if self.reachable is not False:
            logger.warning(
                "Redis failed; requests are routed without it until it is back: %s", error
            )
        self.reachable, self._failure = False, Fault.of(error)
        await self._reconnect_if_due()

    async def _reconnect_if_due(self) -> None:
        """After a failover the old primary keeps the connection, and refuses writes."""
        demoted = self.fault is not None and self.fault.reason is Reason.READ_ONLY
        if demoted or time.monotonic() - self._connected_at > RECONNECT_SECONDS:
            self._connected_at = time.monotonic()
            with suppress(Exception):  # a connection that fails to close is dropped all the same
                await _promptly(self._redis.connection_pool.disconnect())

    async def close(self) -> None:
        await self._redis.aclose()


async def _promptly(command: Awaitable[Any]) -> Any:
    """redis-py's own timeout uses `wait_for`, which in Python 3.11 can swallow a cancellation and
    so keep a service from ever stopping."""
    try:
        async with asyncio.timeout(COMMAND_SECONDS):
            return await command
    except TimeoutError:
        raise TimeoutError(f"no answer within {COMMAND_SECONDS:g} s") from None
