"""A fake model, for testing everything around one. It imports no torch.

It follows plans as a real runner does and records which prefix each KV slot was computed from,
and for which cache group, so a plan that reads a wrong or unwritten slot fails loudly. So does
one that restores recurrent state from anything but a whole snapshot of that very prefix. Its tokens
are a hash of the prefix, the seed and the choice: the same wherever a request runs. A LoRA
adapter's digest is part of the prefix, and no plan may refill the slot of a row that goes on. So
are an image's embeddings; see fake_images.py.

A prompt that contains `<<say:TEXT>>` (TEXT in base64; see `script`) is answered with TEXT and EOS.
"""

import base64
import hashlib
import math
import os
import re
import signal
import time
from bisect import bisect_right
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import numpy as np

from gpu_worker.lora.store import HostStore
from octavo_core.protocol.plan import StepResult
from octavo_core.protocol.replica import KVGroupSpec, ModelSpec, ReplicaSpec
from octavo_core.protocol.request import Logprobs, Sampling
from tests.support.fake_adapters import FakeSlots
from tests.support.fake_images import FakeEncoderCache, FakeImageStore, embedded
from tests.support.fake_matchers import FakeMatchers
from tests.support.fake_pool import REJECTED, FakePool

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE, EOS = 49152, 2
FIRST_WORD = 1000  # lower ids include special tokens and lone bytes
FAILURE = "the fake was told to fail"


def script(text):
    """What to put in a prompt so that the fake answers with `text`."""
    return f"<<say:{base64.b64encode(text.encode()).decode()}>>"


def extend(state, token):
    """The fake's KV for a token: a digest of it and of all before it."""
    return (state * 1_000_003 + int(token) + 1) % (2**61 - 1)


def initial_state(adapter):
    """Before the first token, under the adapter of this digest."""
    return int.from_bytes(hashlib.sha256(adapter.encode()).digest()[:7]) if adapter else 0


def pick(state, sampling, vocab_size):
    noise = (sampling.seed, sampling.choice) if sampling.temperature else ()
    first = FIRST_WORD if vocab_size > 2 * FIRST_WORD else 0
    return first + hash((state, *noise)) % (vocab_size - first)


def expected_output(prompt, sampling, vocab_size=VOCAB_SIZE, adapter="", images=()):
    """What an undisturbed request yields, worked out with no planner and no KV."""
    state, output = initial_state(adapter), []
    for token in embedded(prompt, images):
        state = extend(state, token)
    while len(output) < sampling.max_tokens and not (output and output[-1] in sampling.stop_ids):
        output.append(pick(state, sampling, vocab_size))
        state = extend(state, output[-1])
    return output


@cache
def smollm_bundle():
    from gpu_worker.checkpoint.hub import fetch_tokenizer
    from octavo_core.text.tokenizer import bundle_tokenizer

    return bundle_tokenizer(fetch_tokenizer(MODEL))


def fake_spec(
    name="fake",
    *,
    identity=None,
    bundle=b"",
    vocab_size=VOCAB_SIZE,
    block_size=16,
    num_blocks=4096,
    max_model_len=8192,
    max_num_seqs=256,
    max_num_batched_tokens=2048,
    windows=(None,),
    images=None,
    **more,
):
    """`windows` has one item for each cache group."""
    groups = tuple(KVGroupSpec(window=window) for window in windows)

    def peak(tokens):
        return sum(g.max_blocks(tokens, max_num_batched_tokens, block_size) for g in groups)

    model = ModelSpec(
        name=name,
        identity=identity or f"{name}/{block_size}",
        vocab_size=vocab_size,
        max_model_len=bisect_right(range(max_model_len), num_blocks, key=peak),
        block_size=block_size,
        eos_ids=(EOS,),
        tokenizer_digest=hashlib.sha256(bundle).hexdigest() if bundle else "",
        images=images,
    )
    limits = {"max_num_seqs": max_num_seqs, "max_num_batched_tokens": max_num_batched_tokens}
    return ReplicaSpec(
        id="fake", model=model, num_blocks=num_blocks, kv_groups=groups, **limits, **more
    )


@dataclass
class Row:
    tokens: list
    prompt_len: int
    computed: int
    sampling: Sampling
    scripted: list | None
    states: list  # what each position's KV should be
    tables: list  # for each group, its blocks by column
    reached: int = 0  # where its last step ended, counting rejected drafts
    adapter: tuple | None = None  # its slot, and the digest that was there at its admission
    images: tuple = ()


@dataclass
class TimedStep:
    output: StepResult
    ends: float

    def done(self):
        return time.monotonic() >= self.ends

    def result(self):
        time.sleep(max(0.0, self.ends - time.monotonic()))
        return self.output


class FakeEngine:
    """A step takes step_seconds, plus token_seconds for each token in it; a plan, all its steps.

    `accept(drafts)` says how many drafts are right. Without `check_kv`, slots are not tracked,
    which makes a step cheap. A prompt with `crash_on` in it kills the process; one with `fail_on`
    fails alone. With `fail_after_stop`, so does the step after a stop token. Amid requests it
    reports at most `max_plan_wait` seconds of idleness, however late a busy machine makes a plan.
    With `lora`, a `WorkerSettings`, it has a store of fake adapters, and loads only from that.
    With `kv`, a `FakeKV`, it has a real KV connector, and its `spec` says so.
    """

    def __init__(
        self,
        spec,
        bundle=b"",
        *,
        step_seconds=0.0,
        token_seconds=0.0,
        check_kv=True,
        accept=lambda drafts: drafts // 2,
        crash_on=None,
        fail_on=None,
        fail_after_stop=False,
        max_plan_wait=math.inf,
        matchers=None,
        lora=None,
        kv=None,
    ):
        self.spec, self.tokenizer_bundle = spec, bundle
        self.matchers = matchers or FakeMatchers()
        self.host, self.adapter_slots = FakeSlots(), {}
        self.pool, self.kv_connector = FakePool(spec), None
        if kv:
            self.kv_connector, self.spec = kv.connect(spec, self.pool)
        self.adapters = HostStore(self.host, lora) if lora else None
        self.images = FakeImageStore() if spec.encoder else None
        self.encoder = FakeEncoderCache(spec)
        self.computed_tokens = 0
        self._times = step_seconds, token_seconds
        self._check_kv, self._accept = check_kv, accept
        self._crash_on, self._fail_on = crash_on, fail_on
        self._fail_after_stop = fail_after_stop
        self._max_plan_wait = max_plan_wait
        self.rows, self._slots, self._snapshots = {}, self.pool.slots, self.pool.snapshots
        self._written, self._read = set(), set()  # blocks, by the plan being launched

    def launch(self, plan):
        self.load_adapters(plan)
        spent = int(plan.counts.sum() + plan.drafts.sum())
        news = len(plan.released_rows) or plan.matcher_tasks or plan.kv_changes
        is_reset = plan.number == 0  # a worker gives itself one when it has lost its scheduler
        assert spent or news or plan.encoder_changes or self.matchers.by_id or is_reset
        assert spent <= self.spec.max_num_batched_tokens
        assert len(set(plan.rows.tolist())) == len(plan.rows)
        assert plan.steps == 1 or (spent == len(plan.rows) and self.spec.pp_size == 1)
        self.matchers.start(plan)
        self.encoder.apply(plan)
        self._apply(plan)
        self._written, self._read = set(), set()
        if self.kv_connector:
            self.kv_connector.before_launch(plan)
        rows = [self.rows[row] for row in plan.rows.tolist()]
        assert all(row.adapter in self.adapter_slots.items() for row in rows if row.adapter)
        starts = [row.computed for row in rows]
        deferred = self.matchers.deferred(plan, rows)
        sampled, errors = self._run_steps(plan, rows)
        for entry in deferred:  # nothing was allowed, so what a real runner reports is no token
            sampled[entry] = [0]
        self.computed_tokens += spent * plan.steps
        now = time.monotonic()
        seconds = plan.steps * (spent and self._times[0] + self._times[1] * spent)
        idle = max(0.0, now - self.pool.busy_until)
        self.pool.busy_until += idle + seconds
        if self.kv_connector:
            self.pool.launched(self._written, self._read)
            self.kv_connector.after_launch(plan)
        if len(plan.rows) > len(plan.new_requests):
            idle = min(idle, self._max_plan_wait)
        result = StepResult(
            number=plan.number,
            counts=np.array([len(tokens) for tokens in sampled], np.int32),
            token_ids=np.array([token for tokens in sampled for token in tokens], np.int32),
            drafted=plan.drafts,
            logprobs={
                i: _logprobs(tokens, row.sampling.logprobs)
                for i, (row, tokens) in enumerate(zip(rows, sampled, strict=True))
                if tokens and row.sampling.logprobs is not None
            },
            prompt_logprobs={
                i: _logprobs(predicted, row.sampling.prompt_logprobs)
                for i, (row, start) in enumerate(zip(rows, starts, strict=True))
                if row.sampling.prompt_logprobs is not None
                and (predicted := row.tokens[start + 1 : min(row.computed + 1, row.prompt_len)])
            },
            errors=errors,
            deferred=deferred,
            ready_matchers=self.matchers.finish(plan),
            device_seconds=seconds,
            idle_seconds=idle,
        )
        return TimedStep(result, self.pool.busy_until)

    def load_adapters(self, plan):
        for load in plan.adapter_loads:
            assert 0 <= load.slot < self.spec.max_loras
            assert not self.adapters or load.digest in self.host.held, "it was not fetched"
            self.adapter_slots[load.slot] = load.digest

    def _run_steps(self, plan, rows):
        """Each entry's tokens, and the errors by entry."""
        entries = list(zip(rows, plan.counts.tolist(), plan.drafts.tolist(), strict=True))
        sampled, errors = [[] for _ in rows], {}
        assert all(0 <= each.step < plan.steps for each in plan.saves)
        for step in range(plan.steps):
            if self._fail_on is not None or self._fail_after_stop:
                errors |= {i: FAILURE for i, row in enumerate(rows) if self._fails(row)}
            starts = [row.computed for row in rows]
            for i, entry in enumerate(entries):
                row, count, _ = entry
                if error := self.encoder.read(row.images, starts[i], starts[i] + count):
                    errors[i] = error
                tokens = self._compute(*entry)
                assert tokens or plan.steps == 1, "a plan of several steps holds a prompt"
                if plan.steps == 1 or i not in errors:
                    sampled[i] += tokens
            # As in a real layer, the whole batch writes its KV before any of it attends.
            if self._check_kv:
                for row, start in zip(rows, starts, strict=True):
                    self._check_reads(row, start)
                for each in plan.saves:
                    if each.step == step:
                        self._save(self.rows[each.row], each.block_ids.tolist())
        return sampled, errors

    def _fails(self, row):
        stopped = len(row.tokens) > row.prompt_len and row.tokens[-1] in row.sampling.stop_ids
        return self._fail_on in row.tokens[: row.prompt_len] or (self._fail_after_stop and stopped)

    def check(self):
        pass

    def close(self):
        if self.kv_connector:
            self.kv_connector.close()

    def _apply(self, plan):
        for row in plan.released_rows.tolist():
            del self.rows[row]
        for new_request in plan.new_requests:
            self._admit(new_request)
        updates = plan.block_groups, plan.block_rows, plan.block_columns, plan.block_ids
        for group, row, column, block in zip(*(each.tolist() for each in updates), strict=True):
            assert 0 <= block < self.spec.num_blocks
            assert column not in self.rows[row].tables[group]
            self.rows[row].tables[group][column] = block
        restores = {each.row: each.block_ids.tolist() for each in plan.restores}
        hits = {each.row for each in plan.new_requests if each.computed}
        assert restores.keys() == (hits if self.spec.snapshot_blocks else set())
        for row, blocks in restores.items() if self._check_kv else ():
            self.check_snapshot(blocks, self.rows[row].states[self.rows[row].computed - 1])

    def _save(self, row, blocks):
        """As in a real layer, the copy can go on from where any of the last drafts ended."""
        assert len(set(blocks)) == self.spec.snapshot_blocks
        first = max(1, row.reached - self.spec.spec_tokens)
        states = row.states[first - 1 : row.computed]
        for piece, block in enumerate(blocks):
            assert 0 <= block < self.spec.num_blocks
            self._snapshots[block] = piece, states
            self._written.add(block)
            for offset in range(self.spec.model.block_size):
                self._slots.pop((block, offset), None)

    def check_snapshot(self, blocks, state):
        """Whether a request whose last token left `state` could go on from these blocks."""
        assert len(blocks) == self.spec.snapshot_blocks
        for piece, block in enumerate(blocks):
            held, states = self._snapshots.get(block, (None, ()))
            assert held == piece and state in states, "a wrong or unwritten snapshot"

    def first_read(self, group, position):
        """The earliest position that the token at `position` attends to."""
        window = self.spec.kv_groups[group].window
        return 0 if window is None else max(0, position - window + 1)

    def _check_reads(self, row, start):
        for group in range(len(row.tables)):
            first = self.first_read(group, start)
            slots = [self._slot(row, group, at) for at in range(first, row.computed)]
            held = list(map(self._slots.get, slots))
            some = *slots[:: self.spec.model.block_size], slots[-1]
            self._read.update(block for block, _ in some)
            ahead = self.spec.draft_head  # whose KV depends on the next token too
            wanted = [(group, each) for each in row.states[first + ahead : row.computed + ahead]]
            assert held == wanted, "a wrong or unwritten slot was read"

    def _admit(self, new_request):
        tokens, prompt_len = new_request.token_ids.tolist(), new_request.prompt_len
        assert 0 <= new_request.row < self.spec.max_num_seqs
        assert new_request.computed < len(tokens)
        if self._crash_on is not None and self._crash_on in tokens[:prompt_len]:
            os.kill(os.getpid(), signal.SIGKILL)
        slot = new_request.adapter_slot
        digest = "" if slot is None else self.adapter_slots[slot]
        inputs = embedded(tokens, new_request.images)
        states = list(accumulate(inputs, extend, initial=initial_state(digest)))[1:]
        scripted = self._script(tokens[:prompt_len])
        tables = [{} for _ in self.spec.kv_groups]
        self.rows[new_request.row] = row = Row(
            tokens, prompt_len, new_request.computed, new_request.sampling, scripted, states, tables
        )
        row.adapter = (slot, digest) if digest else None
        row.images = new_request.images

    def _script(self, prompt):
        if not self.tokenizer_bundle or not self._check_kv:
            return None
        tokenizer = _tokenizer(self.tokenizer_bundle)
        if not (found := re.findall(r"<<say:([\w+/=]*)>>", tokenizer.decode(prompt))):
            return None
        text = base64.b64decode(found[-1]).decode()
        return [*map(int, tokenizer.encode(text, add_special_tokens=False)), EOS]

    def _compute(self, row, count, drafts):
        start, end = row.computed, row.computed + count
        assert count > 0 and end <= len(row.tokens)
        assert end + drafts < self.spec.model.max_model_len
        assert not drafts or (count == 1 and end == len(row.tokens))
        sampled = []
        if end == len(row.tokens):
            sampled = [self._sample(row) for _ in range(1 + (drafts and self._accept(drafts)))]
        row.computed, row.reached = end + max(0, len(sampled) - 1), end + drafts
        if self._check_kv:
            for at in range(start, end + drafts):
                ahead = at + self.spec.draft_head
                state = row.states[ahead] if at < row.computed else REJECTED
                for group in range(len(row.tables)):
                    self._slots[slot := self._slot(row, group, at)] = group, state
                    self._snapshots.pop(slot[0], None)
                    self._written.add(slot[0])
        return sampled

    def _sample(self, row):
        if row.scripted:
            token = row.scripted[min(len(row.tokens) - row.prompt_len, len(row.scripted) - 1)]
        else:
            token = pick(row.states[-1], row.sampling, self.spec.model.vocab_size)
        row.tokens.append(token)
        row.states.append(extend(row.states[-1], token))
        return token

    def _slot(self, row, group, position):
        column, offset = divmod(position, self.spec.model.block_size)
        return row.tables[group][column], offset


@cache
def _tokenizer(bundle):
    from octavo_core.text.tokenizer import Tokenizer

    return Tokenizer(bundle)


def _logprobs(tokens, k):
    """Each token has log-probability -1 and is the likeliest; the ids below it follow."""
    ranks = np.arange(k, dtype=np.int32)
    top_ids = np.abs(np.array(tokens, np.int32)[:, None] - ranks)
    top = np.tile(-1 - ranks, (len(tokens), 1)).astype(np.float32)
    return Logprobs(np.full(len(tokens), -1, np.float32), top_ids, top)
