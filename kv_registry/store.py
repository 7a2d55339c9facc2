"""How the index lies in Redis, and the scripts that read and change it.

    octavo:p:<block hash>   set          the replicas that hold this prefix
    octavo:r:<replica id>   set          the prefixes that this replica holds
    octavo:leases           sorted set   replica id -> when its entries lapse, on Redis's clock

Every write renews its replica's lease, and any scheduler sweeps away the entries of a replica
whose lease has run out. So the index never outgrows the caches of the live replicas, even when
their scheduler is killed. Hashes travel joined into one argument, because redis-py spends more
time on each argument than Redis spends on each key.
"""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from kv_registry.faults import Fault, Reason
from octavo_core.errors import StartupError
from octavo_core.protocol.hashing import HASH_BYTES

log = logging.getLogger(__name__)

COMMAND_SECONDS = 2.0
CHECK_SECONDS = 1.0
# A name is looked up only on connecting, and a server that it has left may show no sign of that.
RECONNECT_SECONDS = 30.0
# The most hashes that one script touches. Look-ups wait while a script runs.
BATCH = 500
# Of a prefix that hundreds of replicas hold, a random few are choice enough.
MAX_HOLDERS = 16

_NOW = "local now = tonumber(redis.call('TIME')[1])"

# ARGV: replica id, lease seconds, hashes stored, hashes evicted.
_WRITE = f"""
{_NOW}
local replica, own = ARGV[1], 'octavo:r:' .. ARGV[1]
local lease = tonumber(redis.call('ZSCORE', 'octavo:leases', replica)) or 0
redis.call('ZADD', 'octavo:leases', now + ARGV[2], replica)
for command, hashes in pairs({{SADD = ARGV[3], SREM = ARGV[4]}}) do
    for i = 1, #hashes, {HASH_BYTES} do
        local hash = hashes:sub(i, i + {HASH_BYTES - 1})
        redis.call(command, 'octavo:p:' .. hash, replica)
        redis.call(command, own, hash)
    end
end
return lease > now and 1 or 0
"""

_SWEEP = f"""
{_NOW}
local replica = redis.call('ZRANGE', 'octavo:leases', 0, now, 'BYSCORE', 'LIMIT', 0, 1)[1]
if not replica then return 0 end
local hashes = redis.call('SPOP', 'octavo:r:' .. replica, {BATCH})
for _, hash in ipairs(hashes) do redis.call('SREM', 'octavo:p:' .. hash, replica) end
if #hashes < {BATCH} then redis.call('ZREM', 'octavo:leases', replica) end
return 1
"""

# ARGV: for each prompt, the hashes of its indexed prefixes, deepest first.
_FIND = f"""
local answers = {{}}
for prompt, hashes in ipairs(ARGV) do
    local holders, count = {{}}, 0
    for i = 1, #hashes, {HASH_BYTES} do
        local key = 'octavo:p:' .. hashes:sub(i, i + {HASH_BYTES - 1})
        for _, replica in ipairs(redis.call('SRANDMEMBER', key, {MAX_HOLDERS})) do
            if not holders[replica] then
                holders[replica], count = (i - 1) / {HASH_BYTES}, count + 1
            end
        end
        if count >= {MAX_HOLDERS} then break end
    end
    answers[prompt] = cjson.encode(holders)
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
        self, replica_id: str, lease_seconds: int, stored: Iterable[bytes], evicted: Iterable[bytes]
    ) -> bool:
        """Apply changes and renew the lease. False means that earlier entries may be missing."""
        arguments = [replica_id, lease_seconds, b"".join(stored), b"".join(evicted)]
        return bool(await _promptly(self._write(args=arguments)))

    async def entries(self, replica_id: str) -> set[bytes]:
        """The hashes that the index has for a replica."""
        key, cursor, hashes = f"octavo:r:{replica_id}", None, set()
        while cursor != 0:
            cursor, batch = await _promptly(self._redis.sscan(key, cursor or 0, count=BATCH))
            hashes.update(batch)
        return hashes

    async def end_lease(self, replica_id: str) -> None:
        await _promptly(self._redis.zadd("octavo:leases", {replica_id: 0}, xx=True))

    async def sweep(self) -> bool:
        """Remove one batch of lapsed entries. False when there were none."""
        return bool(await _promptly(self._sweep()))

    async def find(self, prompts: Sequence[Sequence[bytes]]) -> list[dict[str, int]]:
        """For each list of hashes: replica id -> position of the first that the replica holds."""
        answers: list[dict[str, int]] = json.loads(
            await _promptly(self._find(args=[b"".join(hashes) for hashes in prompts]))
        )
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
                log.warning("Redis takes no entries, so the index is out of date: %s", error)
        else:
            self._refusal = None
            if before is not None:
                log.info("Redis takes entries again.")
        await self._reconnect_if_due()

    def note_success(self) -> None:
        if not self.reachable:
            log.info("Redis is reachable.")
        self.reachable, self._failure = True, None

    async def note_failure(self, error: Exception) -> None:
        if self.reachable is not False:
            log.warning("Redis failed; requests are routed without it until it is back: %s", error)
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
