"""A head's logits are its reference's on every path, and the text is plain decoding's."""

import json
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from gpu_worker.checkpoint.hub import fetch_tokenizer
from octavo import LLM, Client, SamplingParams
from octavo_core.protocol.request import Sampling
from octavo_core.text.tokenizer import Tokenizer
from tests.support.attention_ranks import Ranks
from tests.support.checkpoints import reference_model, write_checkpoint
from tests.support.draft_heads import (
    Eagle3Reference,
    MTPReference,
    assert_drafts_match,
    draft_vocabulary,
    watch_drafts,
    write_eagle3,
    write_with_mtp,
)
from tests.support.driving import (
    SCENARIOS,
    Driver,
    assert_same_answers,
    forbid_eager_steps,
    load,
    load_with_graphs,
    mixed_requests,
    poison,
    random_prompts,
)
from tests.support.fake_engine import MODEL
from tests.support.marks import slow_except
from tests.support.replicas import start

MTP_FAMILIES = ["deepseek_v3", "glm4_moe", "glm4_moe_lite", "qwen3_5", "qwen3_5_moe", "qwen3_next"]
EAGLE3_TARGETS = {"llama": {}, "qwen3": {"model_type": "qwen3"}}
QUICK = ("llama", "glm4_moe")
# Hot enough that the shared noise decides many tokens, so that a random head's drafts often stand.
HOT = Sampling(max_tokens=20, temperature=3.0)
DRAFTS = [3, 0, 1, 0, 0, 2]


def write_pair(folder, family):
    settings = {"spec_tokens": 3, "spec_quantization": "none", "num_gpu_blocks_override": 2048}
    if family in MTP_FAMILIES:
        model = write_with_mtp(folder, family)
        reference = MTPReference(model)
        settings["spec_method"] = "mtp"
    else:
        model = write_checkpoint(folder, family)
        layers = EAGLE3_TARGETS.get(family)
        head = write_eagle3(folder / "head", layers, embedding=family == "llama")
        reference = Eagle3Reference(head, reference_model(model))
        settings["spec_model"] = str(head)
    return SimpleNamespace(folder=model, settings=settings, reference=reference)


@pytest.fixture(
    scope="module", params=slow_except(QUICK, (*EAGLE3_TARGETS, "gemma4", *MTP_FAMILIES))
)
def pair(request, tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def runner(pair):
    with closing(load(pair.folder, **pair.settings)) as runner:
        yield runner


def generate(driver, prompts, sampling=HOT):
    answers = driver.generate(prompts, [replace(sampling, seed=at) for at in range(len(prompts))])
    assert all(len(answer.token_ids) == sampling.max_tokens for answer in answers)
    return answers


def in_a_crowd(engine):
    driver = Driver(engine, window=3, drafts=DRAFTS, max_num_batched_tokens=32, max_num_seqs=4)
    return generate(driver, random_prompts([1, 41, 4, 9, 17, 2]))


def in_tiny_chunks(engine):
    return generate(
        Driver(engine, drafts=DRAFTS, max_num_batched_tokens=5), random_prompts([29, 14])
    )


def after_a_preemption(engine):
    blocks = 16 * len(engine.spec.kv_groups)
    driver = Driver(engine, drafts=DRAFTS, num_blocks=blocks, max_num_batched_tokens=8)
    answers = generate(driver, random_prompts([5, 6, 7, 9]))
    assert any(answer.preemptions for answer in answers)
    return answers


def after_prefix_hits(engine):
    """Prompts part from the first at a block's end, just after one, and in its output."""
    driver, (first, more) = Driver(engine, drafts=DRAFTS), random_prompts([40, 7])
    [answer] = generate(driver, [first])
    prompts = [first[:32] + more, first[:33] + more, first + answer.token_ids + more, first]
    answers = generate(driver, prompts)
    assert answers[2].cached_tokens >= 40
    return answers


def sharing_blocks_in_one_step(engine):
    first, *tails = random_prompts([24, 1, 2, 5])
    answers = generate(Driver(engine, drafts=DRAFTS), [first + tail for tail in [[], *tails]])
    assert any(answer.cached_tokens for answer in answers)
    return answers


def at_the_end_of_the_context(engine):
    length = engine.spec.model.max_model_len - HOT.max_tokens
    return generate(Driver(engine, drafts=[3]), random_prompts([length]))


PATHS = [
    in_a_crowd,
    in_tiny_chunks,
    after_a_preemption,
    after_prefix_hits,
    sharing_blocks_in_one_step,
    at_the_end_of_the_context,
]
SHARING = (after_prefix_hits, sharing_blocks_in_one_step)


def check_path(path, runner, reference, monkeypatch):
    poison(runner.model_forward)
    with monkeypatch.context() as patch:
        passes = watch_drafts(runner, patch)
        answers = path(runner)
    assert {len(each.drafts) for each in passes} == {0, 1, 2}
    assert_drafts_match(passes, reference, most=16 if path in SHARING else 4)
    assert 0 < sum(each.accepted for each in answers) < sum(each.drafted for each in answers)
    return answers


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.__name__)
def test_its_logits_are_the_references(pair, runner, path, monkeypatch):
    check_path(path, runner, pair.reference, monkeypatch)


def test_the_text_is_that_of_plain_decoding_with_every_option(pair, runner):
    prompts, samplings = mixed_requests()
    samplings[1] = replace(samplings[1], temperature=3.0)
    with closing(load(pair.folder)) as plain:
        expected = Driver(plain).generate(prompts, samplings)
    for scenario in ("window 3", "tiny chunks"):
        answers = Driver(runner, drafts=DRAFTS, **SCENARIOS[scenario]).generate(prompts, samplings)
        assert_same_answers(answers, expected)
        assert answers[1].accepted


@pytest.mark.parametrize("pair", ["llama"], indirect=True)
def test_a_request_that_can_draft_nothing_spoils_no_shared_block(pair, runner, monkeypatch):
    """Its first draft writes the last slot of a block that the next request finds cached."""
    outside = min(set(range(131)) - set(draft_vocabulary(100).tolist()))
    driver, [prompt] = Driver(runner, drafts=[3]), random_prompts([8])
    stuck = Sampling(max_tokens=6, allowed_token_ids=frozenset({outside}))
    [answer] = driver.generate([prompt], stuck)
    assert (answer.token_ids, answer.drafted) == ([outside] * 6, 0)
    passes = watch_drafts(runner, monkeypatch)
    assert generate(driver, [prompt + answer.token_ids])[0].cached_tokens == 12
    assert_drafts_match(passes, pair.reference)


@pytest.mark.slow
def test_under_a_grammar_it_follows_the_masked_choice(tmp_path, monkeypatch):
    sizes = {"vocab_size": 49_155, "tokenizer": fetch_tokenizer(MODEL)}
    folder = write_with_mtp(tmp_path, "glm4_moe", **sizes)
    with closing(load(folder, spec_method="mtp", spec_quantization="none")) as runner:
        # The grammar forbids one of three tokens, which the head goes on drafting.
        a, b, c = (Tokenizer(runner.tokenizer_bundle).encode(each)[0] for each in "123")
        allowed = {"grammar": "start: /[12]{30}/", "allowed_token_ids": frozenset({a, b, c})}
        sampling, prompts = replace(HOT, **allowed), random_prompts([9, 2])
        plain = generate(Driver(runner, drafts=[0]), prompts, sampling)
        passes = watch_drafts(runner, monkeypatch)
        answers = generate(Driver(runner, drafts=DRAFTS), prompts, sampling)
    assert_same_answers(answers, plain)
    assert {token for answer in answers for token in answer.token_ids} == {a, b}
    assert 0 < sum(each.accepted for each in answers) < sum(each.drafted for each in answers)
    reference = MTPReference(folder)
    for text, drafts, logits in passes:
        expected = reference.logits(text, drafts)
        torch.testing.assert_close(logits[[a, b, c]], expected[[a, b, c]], atol=5e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("pair", QUICK, indirect=True)
def test_through_vllms_keys_in_the_library_and_the_server(pair, cluster):
    """The real policy decides on drafts, and probes whatever the machine's speed."""
    config = {"method": "glm4_moe_mtp", "num_speculative_tokens": 2}
    if head := pair.settings.get("spec_model"):
        config |= {"method": "eagle3", "model": head}
    prompt, params = [1, 2, 3], SamplingParams(max_tokens=100, temperature=3.0, seed=1)
    results = []
    for speculation in ({}, {"speculative_config": config}):
        with LLM(str(pair.folder), device="cpu", **speculation) as llm:
            results += llm.generate([prompt], params)
    server = cluster.serve(pair.folder, device="cpu", speculative_config=json.dumps(config))
    cluster.ready()
    with Client(server.grpc_address) as client:
        results.append(client.generate(prompt, params))
    plain, *drafted = results
    for result in drafted:
        assert result.outputs[0].token_ids == plain.outputs[0].token_ids
        assert result.outputs[0].receipt.accepted_tokens > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pair", "replay"),
    [("llama", "eager"), ("llama", "graphs"), ("qwen3_5", "graphs")],
    indirect=["pair"],
)
def test_without_native_replay(pair, replay, monkeypatch):
    if replay == "eager":
        runner = load(pair.folder, enforce_eager=True, **pair.settings)
    else:
        runner = load_with_graphs(pair.folder, "cpu", **pair.settings)
        forbid_eager_steps(runner)
        runner.speculator.drafter.follower._prepare_eager = None
    with closing(runner):
        for path in PATHS[:4]:
            check_path(path, runner, pair.reference, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pair", "layout"),
    [
        ("llama", {"stages": 3}),
        ("qwen3_5_moe", {"tensor": 2, "stages": 2}),
        ("glm4_moe", {"stages": 2, "parallel": {"data_parallel_attention_size": 2}}),
    ],
    indirect=["pair"],
)
def test_several_ranks_make_the_drafts_that_one_does(pair, runner, layout):
    with closing(start(pair.folder, **layout, **pair.settings)) as replica:
        assert_same_drafts(replica, runner)


@pytest.fixture(scope="module")
def ranks():
    with closing(Ranks()) as ranks:
        yield ranks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pair", "layout"),
    [("deepseek_v3", {}), ("glm4_moe", {"graphs": True, "max_num_seqs": 4})],
    indirect=["pair"],
)
def test_attention_ranks_share_the_heads_experts_even_when_idle(pair, runner, ranks, layout):
    engine = ranks.load(pair.folder, **layout, **pair.settings)
    assert_same_drafts(engine, runner, hits="graphs" not in layout)
    assert {1, 2} <= set(map(len, engine.busy))


def assert_same_drafts(engine, runner, hits=True):
    def one_at_a_time(engine):
        """So that every layout is asked for the same drafts."""
        driver = Driver(engine, window=1, drafts=[3], max_num_batched_tokens=16)
        answers = [generate(driver, [prompt])[0] for prompt in random_prompts([23, 2, 38])]
        return [(each.token_ids, each.drafted, each.accepted) for each in answers]

    assert one_at_a_time(engine) == one_at_a_time(runner)
    for path in (in_a_crowd, after_prefix_hits) if hits else (in_a_crowd,):
        assert [each.token_ids for each in path(engine)] == [
            each.token_ids for each in path(runner)
        ]


@pytest.mark.gpu
def test_on_a_gpu(pair, monkeypatch):
    runner = load_with_graphs(pair.folder, "cuda", kernel_check="strict", **pair.settings)
    with closing(runner):
        for path in PATHS:
            check_path(path, runner, pair.reference, monkeypatch)
