# mypy: allow-untyped-decorators
"""The gated delta net (GDN) on a GPU; `kernels/delta_net.py` has the idea.

One kernel convolves all the tokens at once. In a second, a program holds the state of one head of
one request in registers, and takes it through that request's tokens one at a time. That is right
for decoding and serves any batch. A long prompt chunk goes faster as matrix products, so where the
host knows its length it may go to `ChunkedRule` instead.
"""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels.delta_net import KEY_EPS, DeltaNetShape, DeltaNetWeights
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.gpu.choices import Choice, Choices
from gpu_worker.kernels.gpu.fla import ChunkedRule
from gpu_worker.kernels.gpu.tiles import ceil_div, dense, power_of_two
from gpu_worker.kernels.state_cache import StateCache

TILE = 16  # tokens
STATE_PER_WARP = 2048  # 64 registers a thread


@cache
def chunked_choice(shape: DeltaNetShape, dtype: torch.dtype) -> Choice[ChunkedRule | None]:
    return Choice(f"long prompts for {shape} in {dtype}", (None, ChunkedRule()))


def delta_net(
    x: Tensor, net: DeltaNetWeights, cache: StateCache, batch: ForwardBatch, choices: Choices
) -> Tensor:
    shape, x = net.shape, dense(x)
    call = _Call(
        x=x,
        mixed=x.new_empty(len(x), shape.channels, dtype=torch.float32),
        strengths=x.new_empty(len(x), 2, shape.value_heads, dtype=torch.float32),
        out=x.new_empty(len(x), shape.outputs),
        net=net,
        memory=cache.memory,
        batch=batch,
    )
    call.convolve()
    rest = 0  # the first request that has no results yet
    # A graph's batch has only bounds on the lengths.
    if not batch.bounds_only and (rule := choices[chunked_choice(shape, x.dtype)]):
        firsts = accumulate(batch.prefill_lens, initial=batch.decode_tokens)
        for chunk, (tokens, first) in enumerate(zip(batch.prefill_lens, firsts, strict=False)):
            if tokens >= rule.shortest:
                request = batch.num_decodes + chunk
                call.recur(range(rest, request))
                # The last tokens may be undone, so they go one at a time.
                call.in_chunks(rule, request, slice(first, first + tokens - shape.lag))
                rest = request + 1
    call.recur(range(rest, len(batch.seq_lens)))
    return call.out


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class _Call:
    x: Tensor
    mixed: Tensor  # [tokens, channels] float32: convolved, with queries and keys of unit length
    strengths: Tensor  # [tokens, 2, value_heads]: beta, and the logarithm of the decay
    out: Tensor
    net: DeltaNetWeights
    memory: Tensor
    batch: ForwardBatch

    def convolve(self) -> None:
        net, shape, batch, tokens = self.net, self.net.shape, self.batch, len(self.x)

        def find_owners() -> Tensor:
            indices = torch.arange(tokens, dtype=torch.int32, device=self.x.device)
            return torch.searchsorted(batch.query_start_loc[1:], indices, right=True)

        _delta_convolve[(ceil_div(tokens, TILE), 2 * shape.key_heads + shape.value_heads)](
            self.x,
            net.conv,
            net.rates,
            net.step_bias,
            self.mixed,
            self.strengths,
            self.out,
            batch.once("owners", find_owners),
            *self._requests(),
            tokens,
            len(batch.seq_lens),
            **_sizes(shape),
            TAPS=shape.taps,
            EPS=KEY_EPS,
            BLOCK=power_of_two(max(shape.key_dim, shape.value_dim)),
            TILE=TILE,
        )

    def recur(self, requests: range, resumed: Tensor | None = None) -> None:
        """`resumed` is the state of one request after all of its tokens that cannot be undone."""
        if requests:
            _delta_rule[(len(requests), self.net.shape.value_heads)](
                self.x,
                self.mixed,
                self.strengths,
                self.net.norm,
                self.net.eps,
                self.out,
                resumed,
                *self._requests(),
                requests.start,
                **_head_sizes(self.net.shape),
            )

    def in_chunks(self, rule: ChunkedRule, request: int, tokens: slice) -> None:
        net, shape, count = self.net, self.net.shape, tokens.stop - tokens.start
        state = self.memory.new_empty(shape.slot_parts[0])
        _delta_state[(shape.value_heads,)](state, *self._requests(), request, **_head_sizes(shape))
        read, state = rule(shape, self.mixed[tokens], self.strengths[tokens], state, self.x.dtype)
        _delta_gate[(count, shape.value_heads)](
            read,
            self.x,
            net.norm,
            net.eps,
            self.out,
            tokens.start,
            WIDTH=self.x.shape[1],
            CHANNELS=shape.channels,
            HEADS=shape.value_heads,
            VALUE=shape.value_dim,
            VALUES=power_of_two(shape.value_dim),
            num_warps=1,
        )
        self.recur(range(request, request + 1), state)

    def _requests(self) -> tuple[object, ...]:
        batch = self.batch
        return self.memory, self.memory.stride(0), batch.rows, batch.query_start_loc, batch.seq_lens


@cache
def _sizes(shape: DeltaNetShape) -> dict[str, int]:
    return {
        "KEY_HEADS": shape.key_heads,
        "HEADS": shape.value_heads,
        "KEY": shape.key_dim,
        "VALUE": shape.value_dim,
        "RING": shape.ring,
    }


@cache
def _head_sizes(shape: DeltaNetShape) -> dict[str, int]:
    """For the kernels that hold a head's state, in a tile of [VALUES, KEYS]."""
    keys, values = power_of_two(shape.key_dim), power_of_two(shape.value_dim)
    warps = min(max(keys * values // STATE_PER_WARP, 1), 16)
    return _sizes(shape) | {"LAG": shape.lag, "KEYS": keys, "VALUES": values, "num_warps": warps}


_VARYING = ["slot_stride", "rows", "starts", "seq_lens"]


@triton.jit(do_not_specialize=[*_VARYING, "tokens", "requests"])
def _delta_convolve(
    x: tl.tensor, weight: tl.tensor, rates: tl.tensor, step_bias: tl.tensor, mixed: tl.tensor,
    strengths: tl.tensor, out: tl.tensor, owners: tl.tensor, memory: tl.tensor,
    slot_stride: tl.tensor, rows: tl.tensor, starts: tl.tensor, seq_lens: tl.tensor,
    tokens: tl.tensor, requests: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, RING: tl.constexpr, TAPS: tl.constexpr,
    EPS: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of tokens and one head of queries, keys or values. It only reads the ring."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    WIDTH: tl.constexpr = CHANNELS + HEADS * (VALUE + 2)
    token = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    owner = tl.load(owners + token, token < tokens, requests)
    end = tl.load(seq_lens + owner, owner < requests, 0)
    live = end > 0
    offset = token - tl.load(starts + owner, live, 0)
    position = end - tl.load(starts + owner + 1, live, 0) + token
    ring = _slot(memory, slot_stride, tl.load(rows + owner, live, 0)) + HEADS * VALUE * KEY

    head = tl.program_id(1) - 2 * KEY_HEADS  # negative for queries and keys
    dim = tl.arange(0, BLOCK)[None, :]
    inside = dim < tl.where(head < 0, KEY, VALUE)
    column = 2 * KEY_HEADS * KEY + head * tl.where(head < 0, KEY, VALUE) + dim
    total = tl.zeros((TILE, BLOCK), tl.float32)
    for age in tl.static_range(TAPS):
        seen = live & inside & (age <= position)
        new = tl.load(x + (token - age) * WIDTH + column, seen & (age <= offset), 0.0)
        kept = ring + (position - age) % RING * CHANNELS + column
        old = tl.load(kept, seen & (age > offset), 0.0)
        tap = tl.load(weight + (TAPS - 1 - age) * CHANNELS + column, inside, 0.0)
        total += (new.to(tl.float32) + old) * tap
    total *= tl.sigmoid(total)
    if head < 0:
        total *= tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + EPS)
    else:
        logits = x + token * WIDTH + CHANNELS + HEADS * VALUE + head
        beta = tl.sigmoid(tl.load(logits, live, 0.0).to(tl.float32))
        step = tl.load(logits + HEADS, live, 0.0).to(tl.float32) + tl.load(step_bias + head)
        rate = tl.load(rates + head)
        softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
        tl.store(strengths + token * 2 * HEADS + head, beta, live)
        tl.store(strengths + (token * 2 + 1) * HEADS + head, -rate * softplus, live)
        padding = (token < tokens) & (end == 0) & inside
        tl.store(out + (token * HEADS + head) * VALUE + dim, 0.0, padding)
    tl.store(mixed + token * CHANNELS + column, total, live & inside)


@triton.jit(do_not_specialize=[*_VARYING, "first_request"])
def _delta_rule(
    x: tl.tensor, mixed: tl.tensor, strengths: tl.tensor, norm: tl.tensor, eps: tl.tensor,
    out: tl.tensor, resumed: tl.tensor, memory: tl.tensor, slot_stride: tl.tensor, rows: tl.tensor,
    starts: tl.tensor, seq_lens: tl.tensor, first_request: tl.tensor, KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, RING: tl.constexpr,
    LAG: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """One value head of one request: the delta rule, the gated norm, and its part of the slot."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    WIDTH: tl.constexpr = CHANNELS + HEADS * (VALUE + 2)
    request, head = first_request + tl.program_id(0), tl.program_id(1)
    end, last = tl.load(seq_lens + request), tl.load(starts + request + 1)
    start = end - (last - tl.load(starts + request))
    if (end == 0) | (start == end):
        return
    origin = (last - end).to(tl.int64)  # plus a position, it is a token of the batch
    slot = _slot(memory, slot_stride, tl.load(rows + request))
    k, v = tl.arange(0, KEYS)[None, :], tl.arange(0, VALUES)[:, None]
    cells, inside = (head * VALUE + v) * KEY + k, (v < VALUE) & (k < KEY)
    stored = slot + cells
    updates, counter = _updates(slot, head, CHANNELS, HEADS, KEY, VALUE, RING, LAG)
    if resumed is None:
        state, settled = _catch_up(stored, updates, counter, start, end, k, v, KEY, VALUE, LAG)
        begin = start
    else:
        state, settled, begin = tl.load(resumed + cells, inside, 0.0), end - LAG, end - LAG
        tl.store(stored, state, inside)
    tl.debug_barrier()  # one thread will overwrite what all have read
    tl.store(counter, settled)

    queries = head // (HEADS // KEY_HEADS) * KEY + k
    keys, values = queries + KEY_HEADS * KEY, 2 * KEY_HEADS * KEY + head * VALUE + v
    for position in range(begin, end):
        token = origin + position
        query = tl.load(mixed + token * CHANNELS + queries, k < KEY, 0.0)
        key = tl.load(mixed + token * CHANNELS + keys, k < KEY, 0.0)
        value = tl.load(mixed + token * CHANNELS + values, v < VALUE, 0.0)
        beta = tl.load(strengths + token * 2 * HEADS + head)
        decay = tl.exp(tl.load(strengths + (token * 2 + 1) * HEADS + head))
        state *= decay
        delta = beta * (value - tl.sum(state * key, 1, keep_dims=True))
        state += delta * key
        read = tl.sum(state * query, 1, keep_dims=True) * KEY**-0.5
        _gate(read, x, norm, eps, out, token, head, v, WIDTH, CHANNELS, HEADS, VALUE)
        if position + 1 == settled:
            tl.store(stored, state, inside)
        if LAG > 0 and position >= settled:
            update = updates + position % LAG * (KEY + VALUE + 1)
            tl.store(update + k, key, k < KEY)
            tl.store(update + KEY + v, delta, v < VALUE)
            tl.store(update + KEY + VALUE, decay)

    # The newest inputs go to the convolution's ring. A key head's first reader takes it along.
    leads = (k < KEY) & (head % (HEADS // KEY_HEADS) == 0)
    for position in range(tl.maximum(start, end - RING), end):
        source = x + (origin + position) * WIDTH
        kept = slot + HEADS * VALUE * KEY + position % RING * CHANNELS
        tl.store(kept + queries, tl.load(source + queries, leads).to(tl.float32), leads)
        tl.store(kept + keys, tl.load(source + keys, leads).to(tl.float32), leads)
        tl.store(kept + values, tl.load(source + values, v < VALUE).to(tl.float32), v < VALUE)


@triton.jit(do_not_specialize=[*_VARYING, "request"])
def _delta_state(
    out: tl.tensor, memory: tl.tensor, slot_stride: tl.tensor, rows: tl.tensor, starts: tl.tensor,
    seq_lens: tl.tensor, request: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, RING: tl.constexpr, LAG: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """One head's state before a request's first token."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    head, slot = tl.program_id(0), _slot(memory, slot_stride, tl.load(rows + request))
    start = tl.load(seq_lens + request) - tl.load(starts + request + 1) + tl.load(starts + request)
    k, v = tl.arange(0, KEYS)[None, :], tl.arange(0, VALUES)[:, None]
    cells = (head * VALUE + v) * KEY + k
    updates, counter = _updates(slot, head, CHANNELS, HEADS, KEY, VALUE, RING, LAG)
    state, _ = _catch_up(slot + cells, updates, counter, start, 0, k, v, KEY, VALUE, LAG)
    tl.store(out + cells, state, (v < VALUE) & (k < KEY))


@triton.jit(do_not_specialize=["first"])
def _delta_gate(
    read: tl.tensor, x: tl.tensor, norm: tl.tensor, eps: tl.tensor, out: tl.tensor,
    first: tl.tensor, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, HEADS: tl.constexpr,
    VALUE: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    token, head, v = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, VALUES)
    own = tl.load(read + (token * HEADS + head) * VALUE + v, v < VALUE, 0.0).to(tl.float32)
    _gate(own, x, norm, eps, out, first + token, head, v, WIDTH, CHANNELS, HEADS, VALUE)


@triton.jit
def _slot(memory: tl.tensor, slot_stride: tl.tensor, row: tl.tensor) -> tl.tensor:
    # Slots lie a multiple of 16 words apart, and knowing that lets the compiler widen its loads.
    return memory + row.to(tl.int64) * (slot_stride // 16) * 16


@triton.jit
def _updates(
    slot: tl.tensor, head: tl.tensor, CHANNELS: tl.constexpr, HEADS: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, RING: tl.constexpr, LAG: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Where a head's `updates` and `applied` of `DeltaNetSlots` are."""
    updates, each = slot + HEADS * VALUE * KEY + RING * CHANNELS, LAG * (KEY + VALUE + 1)
    return updates + head * each, (updates + HEADS * each + head).to(tl.pointer_type(tl.int32))


@triton.jit
def _catch_up(
    stored: tl.tensor, updates: tl.tensor, counter: tl.tensor, start: tl.tensor, end: tl.tensor,
    k: tl.tensor, v: tl.tensor, KEY: tl.constexpr, VALUE: tl.constexpr, LAG: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The state of `start` tokens, and how many the stored one will hold once `end` have run.

    It is stored on the way, if that is no more than `start`.
    """
    inside = (v < VALUE) & (k < KEY)
    applied = tl.minimum(tl.maximum(tl.load(counter), tl.maximum(start - LAG, 0)), start)
    settled = tl.maximum(applied, end - LAG)
    state = tl.load(stored, inside & (applied > 0), 0.0)
    if LAG > 0:
        for position in range(applied, start):
            update = updates + position % LAG * (KEY + VALUE + 1)
            state *= tl.load(update + KEY + VALUE)
            state += tl.load(update + KEY + v, v < VALUE, 0.0) * tl.load(update + k, k < KEY, 0.0)
            if position + 1 == settled:
                tl.store(stored, state, inside)
    return state, settled


@triton.jit
def _gate(
    read: tl.tensor, x: tl.tensor, norm: tl.tensor, eps: tl.tensor, out: tl.tensor,
    token: tl.tensor, head: tl.tensor, v: tl.tensor, WIDTH: tl.constexpr, CHANNELS: tl.constexpr,
    HEADS: tl.constexpr, VALUE: tl.constexpr,
) -> None:  # fmt: skip
    """Write one head's output for one token."""
    gate = tl.load(x + token * WIDTH + CHANNELS + head * VALUE + v, v < VALUE, 0.0).to(tl.float32)
    normed = read * tl.rsqrt(tl.sum(read * read) / VALUE + eps) * tl.load(norm + v, v < VALUE, 0.0)
    gated = (normed * gate * tl.sigmoid(gate)).to(out.dtype.element_ty)
    tl.store(out + (token * HEADS + head) * VALUE + v, gated, v < VALUE)
