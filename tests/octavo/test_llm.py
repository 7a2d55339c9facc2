"""`LLM`: its own logic over the fake engine, and its answers against transformers."""

import gc
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import octavo
from octavo import LLM, ContextTooLong, InvalidRequest, SamplingParams, StartupError, Unavailable
from octavo_core.protocol.request import Sampling
from tests.support.checkpoints import greedy, reference_model, write_checkpoint
from tests.support.fake_engine import (
    FakeEngine,
    expected_output,
    fake_spec,
    script,
    smollm_bundle,
)
from tests.support.texts import smollm

FOUR = SamplingParams(max_tokens=4, temperature=0)
FAILS = 999


class Watched(FakeEngine):
    """Records the order of launches and reads, and runs `on_launch` in the middle of each."""

    def __init__(self, **limits):
        super().__init__(fake_spec(**limits), smollm_bundle(), fail_on=FAILS)
        self.events, self.prompts, self.closed = [], [], 0
        self.on_launch = lambda plan: None

    def launch(self, plan):
        self.on_launch(plan)
        self.events.append(("launch", plan.number))
        self.prompts += [new_request.token_ids.tolist() for new_request in plan.new_requests]
        step = super().launch(plan)
        read = step.result
        step.result = lambda: self.events.append(("read", plan.number)) or read()
        return step

    def close(self):
        self.closed += 1


@pytest.fixture
def start(monkeypatch):
    def start(max_num_seqs=4, **settings):
        engine = Watched(max_num_seqs=max_num_seqs, max_model_len=128, num_blocks=64)
        monkeypatch.setattr("octavo.llm._start_engine", lambda *_: engine)
        monkeypatch.setattr("octavo.llm.Tokenizer", lambda bundle: smollm())
        return LLM("fake", **settings), engine

    return start


def tokens(results):
    return [result.outputs[0].token_ids for result in results]


def expected(*prompts, count=4):
    return [expected_output(prompt, Sampling(max_tokens=count)) for prompt in prompts]


def test_every_form_of_prompt_gives_the_same_result(start):
    llm, _ = start()
    text, ids = "one two", smollm().encode("one two")
    forms = [text, ids, np.array(ids), torch.tensor(ids), {"prompt": text}]
    forms += [{"prompt_token_ids": ids, "cache_salt": "mine"}]
    for form in forms:
        assert tokens(llm.generate(form, FOUR)) == expected(ids)
    results = llm.generate(iter(forms), FOUR)
    assert tokens(results) == expected(ids) * len(forms)
    assert (results[0].prompt, results[0].prompt_token_ids, results[1].prompt) == (text, ids, None)
    assert results[0].outputs[0].text == smollm().decode(expected(ids)[0])
    assert tokens(llm.generate(np.array([ids, ids]), FOUR)) == expected(ids, ids)
    assert llm.generate([]) == []


def test_chat_takes_one_conversation_or_many(start):
    llm, _ = start()
    talks = [[{"role": "user", "content": script(answer)}] for answer in ("Yes.", "No.")]
    assert [result.outputs[0].text for result in llm.chat(talks)] == ["Yes.", "No."]
    [result] = llm.chat(talks[0])
    assert result.prompt_token_ids == llm.tokenize(talks[0])
    assert llm.detokenize(result.prompt_token_ids).endswith("<|im_start|>assistant\n")


def test_any_number_of_prompts_passes_through_a_queue_of_one(start):
    llm, _ = start(max_queued_requests=1)
    prompts = [[i, 1] for i in range(300)]
    results = llm.generate(prompts, SamplingParams(max_tokens=4, temperature=0, n=2))
    assert tokens(results) == expected(*prompts)
    assert all([each.index for each in result.outputs] == [0, 1] for result in results)


def test_each_prompt_may_have_its_own_settings_and_priority(start):
    llm, engine = start(max_num_seqs=1, scheduling_policy="priority")
    params = [SamplingParams(max_tokens=count) for count in (1, 2, 3, 4)]
    results = llm.generate([[1], [2], [3], [4]], params, priority=[3, 1, 2, 0])
    assert list(map(len, tokens(results))) == [1, 2, 3, 4]
    assert engine.prompts == [[4], [2], [3], [1]]
    with pytest.raises(InvalidRequest, match="4 items for 1 prompts"):
        llm.generate([[1]], params)


def test_next_step_is_launched_before_the_last_is_read(start):
    llm, engine = start()
    llm.generate([1], FOUR)
    for step in range(3):
        assert engine.events.index(("launch", step + 1)) < engine.events.index(("read", step))


def test_stop_string_ends_the_work_as_well_as_the_text(start):
    llm, engine = start()
    [result] = llm.generate(script("one two" + " three" * 9), SamplingParams(stop="two"))
    assert (result.outputs[0].text, result.outputs[0].stop_reason) == ("one ", "two")
    assert engine.computed_tokens <= len(result.prompt_token_ids) + 3


@pytest.mark.parametrize("bad", [[5] * 200, None, {"text": "a"}, [{"role": "user"}], ""])
def test_bad_prompt_is_refused_before_any_work_and_the_next_call_is_served(start, bad):
    llm, engine = start()
    with pytest.raises(InvalidRequest, match=r"^prompt: "):
        llm.generate([[1], bad], FOUR)
    assert not engine.events
    assert tokens(llm.generate([1], FOUR)) == expected([1])


def test_refusal_says_which_prompt_of_the_batch(start):
    with pytest.raises(ContextTooLong, match="prompt 2 of the batch"):
        start()[0].generate([[1], [2], [5] * 200])


def test_request_that_fails_does_not_cost_the_batch(start, caplog):
    results = start()[0].generate([[1], [FAILS], [2]], FOUR)
    assert [result.outputs[0].finish_reason for result in results] == ["length", "error", "length"]
    assert "told to fail" in results[1].outputs[0].error
    assert "prompt 1 failed" in caplog.text
    assert tokens(results[::2]) == expected([1], [2])


def interrupt_at(number, times=1):
    def on_launch(plan):
        for _ in range(times if plan.number == number else 0):
            signal.raise_signal(signal.SIGINT)

    return on_launch


@pytest.fixture
def ctrl_c_raises():
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored in a background job
    yield
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler


@pytest.mark.parametrize("step", [0, 3])
def test_ctrl_c_in_mid_step_abandons_the_batch_and_leaves_it_usable(start, ctrl_c_raises, step):
    llm, engine = start()
    engine.on_launch, prompts = interrupt_at(step), [[i] * 40 for i in range(20)]
    with pytest.raises(KeyboardInterrupt):
        llm.generate(prompts, SamplingParams(max_tokens=80))
    engine.prompts.clear()
    assert tokens(llm.generate(prompts[:2], FOUR)) == expected(*prompts[:2])
    assert engine.prompts == prompts[:2]
    assert len(engine.events) < 30


def test_second_ctrl_c_does_not_wait_for_the_step(start, ctrl_c_raises):
    llm, engine = start()
    engine.on_launch = interrupt_at(0, times=2)
    with pytest.raises(KeyboardInterrupt):
        llm.generate([1], FOUR)
    assert not engine.events
    with pytest.raises(Unavailable, match="make a new one"):
        llm.generate([1], FOUR)


def test_a_receipt_runs_from_the_call_to_its_last_token(start, monkeypatch):
    llm, _ = start(max_num_seqs=1)
    prepare = octavo.llm.prepare
    monkeypatch.setattr("octavo.llm.prepare", lambda *given: time.sleep(0.02) or prepare(*given))
    began = time.monotonic()
    results = llm.generate([[1], [2], [3], [4]], FOUR, use_tqdm=False)
    latency = time.monotonic() - began
    receipts = [result.outputs[0].receipt for result in results]
    ends = [
        each.prepare_seconds + each.queue_seconds + each.prefill_seconds + each.decode_seconds
        for each in receipts
    ]
    assert all(each.prepare_seconds >= 0.08 for each in receipts)
    assert ends == sorted(set(ends)) and ends[-1] <= latency


def test_threads_take_turns(start):
    llm, _ = start()
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda i: llm.generate([i], FOUR, use_tqdm=False)[0], range(12))
    assert tokens(results) == expected(*([i] for i in range(12)))


def test_engine_is_closed_once_by_leaving_the_block_or_by_dropping_the_llm(start):
    llm, engine = start()
    with llm:
        assert engine.closed == 0
    llm.close()
    assert engine.closed == 1
    with pytest.raises(Unavailable, match="closed"):
        llm.generate([1])
    llm, engine = start()
    del llm
    gc.collect()
    assert engine.closed == 1


def test_progress_goes_to_standard_error_unless_turned_off(start, capsys):
    llm, _ = start()
    llm.generate([[1], [2]], FOUR, use_tqdm=False)
    assert capsys.readouterr() == ("", "")
    llm.generate([[1], [2]], FOUR)
    out, err = capsys.readouterr()
    assert (out, "2/2" in err) == ("", True)


def test_wrong_setting_is_named_before_anything_loads():
    with pytest.raises(StartupError, match="did you mean max_model_len"):
        LLM("anything", max_model_length=5)
    with pytest.raises(StartupError, match=r"^plan_window must be"):
        LLM("anything", plan_window=0)


def test_real_model_gives_transformers_tokens_and_logprobs_in_vllms_shape(tmp_path):
    folder, prompts = write_checkpoint(tmp_path), [[5, 9, 2], list(range(40))]
    reference = reference_model(folder)
    params = SamplingParams(max_tokens=6, temperature=0, logprobs=2, prompt_logprobs=0)
    with LLM(folder, device="cpu", num_gpu_blocks_override=32, max_num_batched_tokens=16) as llm:
        results = llm.generate(prompts, params)
    assert tokens(results) == [greedy(reference, prompt, 6) for prompt in prompts]
    for prompt, result in zip(prompts, results, strict=True):
        [output] = result.outputs
        whole = prompt + output.token_ids
        table = reference(torch.tensor([whole])).logits[0].log_softmax(-1).detach()
        wanted = [table[at, token].item() for at, token in enumerate(whole[1:])]
        first, *positions = result.prompt_logprobs + output.logprobs
        got = [each[token].logprob for each, token in zip(positions, whole[1:], strict=True)]
        assert first is None
        assert got == pytest.approx(wanted, abs=1e-3)
        assert output.cumulative_logprob == pytest.approx(sum(wanted[-6:]), abs=1e-3)
        assert [entry.rank for entry in output.logprobs[0].values()] == [1, 2]


def run_python(program, cwd):
    environment = os.environ | {"PYTHONPATH": ""}
    subprocess.run([sys.executable, "-c", program], check=True, cwd=cwd, env=environment)


def test_import_is_light_and_ignores_a_users_own_router(tmp_path):
    (tmp_path / "router.py").write_text("raise SystemExit('the wrong router was imported')")
    program = """
import sys, octavo
assert not {"grpc", "numpy", "tokenizers"} & sys.modules.keys()
octavo.Client
assert not {"tokenizers", "llguidance"} & sys.modules.keys()
octavo.LLM
assert not {"torch", "transformers"} & sys.modules.keys()
sys.modules["torch"] = None  # as if it were not installed
try:
    octavo.LLM("anything")
except octavo.StartupError as error:
    assert "[worker]" in str(error)
else:
    raise AssertionError
"""
    run_python(program, tmp_path)


def test_every_public_name_exists():
    assert all(getattr(octavo, name).__name__ == name for name in octavo.__all__)
