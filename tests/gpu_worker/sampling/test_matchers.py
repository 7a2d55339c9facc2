"""Slow grammars beside other requests, with the real planner and a real runner."""

from itertools import count
from threading import Event
from types import SimpleNamespace

import pytest

from gpu_worker.sampling import mask_builder, matchers
from octavo_core.protocol.request import End, Sampling
from tests.support.driving import Driver, load

PATIENCE = 60
LETTERS = "start: /[a-z ]{200}/"
DIGITS = "start: /[0-9]{200}/"
AMBIGUOUS = "start: s\ns: s s | /[a-z ]/"


@pytest.fixture(scope="module")
def runner(worded_folder):
    return load(worded_folder, spec_model=str(worded_folder))


def under(grammar, choice=0, max_tokens=8):
    return Sampling(max_tokens=max_tokens, temperature=1.0, seed=3, choice=choice, grammar=grammar)


@pytest.fixture
def compiler(monkeypatch):
    """Notes what is compiled. Grammars that begin as LETTERS does wait until it is `free`."""
    seen, compile_ = SimpleNamespace(grammars=[], free=Event()), matchers.new_matcher

    def gated(tokenizer, grammar):
        seen.grammars.append(grammar)
        assert not grammar.startswith(LETTERS) or seen.free.wait(PATIENCE)
        return compile_(tokenizer, grammar)

    monkeypatch.setattr(matchers, "new_matcher", gated)
    yield seen
    seen.free.set()


def masks_take(monkeypatch, seconds):
    """A fake clock for the masks that steps build."""
    ticks = count()
    clock = SimpleNamespace(thread_time=lambda: next(ticks) * seconds)
    monkeypatch.setattr(mask_builder, "time", clock)


def test_choices_prompts_and_readmissions_share_one_compilation(runner, compiler):
    requests = [([7 + i % 2] * 3, under(DIGITS, i, max_tokens=16)) for i in range(4)]
    alone = [Driver(runner, drafts=[0]).tokens([prompt], each)[0] for prompt, each in requests]
    compiler.grammars.clear()
    answers = Driver(runner, drafts=[0], num_blocks=9).generate(*zip(*requests, strict=True))
    assert [answer.token_ids for answer in answers] == alone
    assert any(answer.preemptions for answer in answers)
    assert compiler.grammars == [DIGITS]


def test_keys_share_no_compilation(runner, compiler):
    driver = Driver(runner)
    for tenant in "ab":
        driver.submit([1], under(DIGITS, max_tokens=1), tenant=tenant)
    driver.finish()
    assert compiler.grammars == [DIGITS, DIGITS]


def test_another_keys_requests_finish_while_one_keys_compilations_are_stuck(runner, compiler):
    driver = Driver(runner, drafts=[0], max_num_seqs=4)
    driver.waits_for_matchers = False
    heavy = [
        driver.submit([1], under(LETTERS + "\n" * i, max_tokens=2), tenant="heavy")
        for i in range(40)
    ]
    light = [driver.submit([2], under(grammar), tenant="light") for grammar in ("", DIGITS)]
    while not all(answer.end for answer in light):
        driver.step()
    assert [answer.end for answer in light] == [End.LENGTH] * 2
    assert all(answer.cached_tokens is None for answer in heavy)  # none has taken a row
    compiler.free.set()
    driver.finish()
    assert {answer.end for answer in heavy} == {End.LENGTH}
    assert not runner._masks.matchers._by_id


def test_a_new_scheduler_is_not_kept_waiting_by_the_last_ones_grammars(runner, compiler):
    old = Driver(runner)
    old.waits_for_matchers = False
    for i in range(16):
        old.submit([1], under(LETTERS + "\n" * i))
    old.step()
    new = Driver(runner, drafts=[0])
    [free] = new.generate([[1]], under(""))
    compiler.free.set()
    [constrained] = new.generate([[1]], under(DIGITS))
    assert free.end == constrained.end == End.LENGTH
    assert len(compiler.grammars) < 16 or runner._masks._compiler.threads._share == 16


def test_a_new_scheduler_frees_what_the_last_one_left_in_its_rows(runner):
    old = Driver(runner, drafts=[0], max_num_batched_tokens=8)
    for _ in range(2):
        old.submit([1], under(DIGITS, max_tokens=100))
    while len(runner._masks._constraints) < 2:
        old.step()
    old.submit([1] * 40, Sampling(max_tokens=1, prompt_logprobs=1))
    while not runner._logprobs.scores_prompts:
        old.step()
    Driver(runner, drafts=[0]).generate([[1]], under(""))
    assert not runner._masks._constraints
    assert not runner._logprobs.scores_prompts  # which makes every step keep all its hidden states


@pytest.mark.parametrize(
    "options",
    [{"drafts": [0]}, {"drafts": [2, 0], "window": 3}, {"drafts": [0], "num_blocks": 14}],
    ids=["plain", "drafts", "tight pool"],
)
def test_slow_masks_leave_the_step_and_change_no_token(runner, monkeypatch, options):
    requests = [([5], under(LETTERS, i, max_tokens=12)) for i in range(6)] + [([6], under(DIGITS))]
    masks_take(monkeypatch, 0)
    quick = Driver(runner, drafts=[0]).tokens(*zip(*requests, strict=True))

    masks_take(monkeypatch, 0.005)
    filled, fill = [], mask_builder.MaskBuilder._fill
    monkeypatch.setattr(
        mask_builder.MaskBuilder,
        "_fill",
        lambda *args: filled.append(args[-1].tenant) or fill(*args),
    )
    driver = Driver(runner, **options)
    heavy = [driver.submit(*each, tenant="heavy") for each in requests[:-1]]
    light = driver.submit(*requests[-1], tenant="light")
    driver.finish()
    assert [answer.token_ids for answer in (*heavy, light)] == quick
    assert all(answer.preemptions for answer in heavy)
    assert filled.count("heavy") <= 16  # of 72, at 5 ms each against 40 ms saved and 8 ms a step
    assert not light.preemptions or "num_blocks" in options


def test_a_grammar_that_grows_ever_slower_fails_alone(runner, monkeypatch):
    monkeypatch.setattr(matchers, "MAX_MASK_SECONDS", 0.03)
    driver = Driver(runner, drafts=[0])
    slow = driver.submit([1], under(AMBIGUOUS, max_tokens=100), tenant="heavy")
    other = driver.submit([1], under(DIGITS, max_tokens=30), tenant="light")
    driver.finish()
    assert (slow.end, slow.error) == (End.FAILED, matchers.TOO_SLOW)
    assert slow.token_ids and other.end == End.LENGTH


def test_one_stall_that_is_charged_to_a_mask_fails_no_request(runner, monkeypatch):
    [expected] = Driver(runner, drafts=[0]).tokens([[1]], under(DIGITS))
    ticks = count()
    clock = SimpleNamespace(thread_time=lambda: 0.0 if next(ticks) < 3 else 10.0)
    monkeypatch.setattr(mask_builder, "time", clock)
    [answer] = Driver(runner, drafts=[0]).generate([[1]], under(DIGITS))
    assert (answer.end, answer.token_ids, answer.preemptions) == (End.LENGTH, expected, 1)
