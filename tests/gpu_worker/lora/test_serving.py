"""Adapters that peft has trained give peft's tokens and logprobs, however they are batched."""

import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from gpu_worker.runner.dummy_plan import dummy_plan
from octavo_core.errors import StartupError
from octavo_core.protocol.plan import AdapterLoad
from octavo_core.protocol.request import Sampling
from tests.support.adapters import models_of, peft_model, train_adapter
from tests.support.backends import use_backends
from tests.support.checkpoints import FAMILIES, edit_weights, reference_model, write_checkpoint
from tests.support.draft_heads import write_eagle3, write_with_mtp
from tests.support.driving import Driver, forbid_eager_steps, load, load_with_graphs, random_prompts
from tests.support.marks import slow_except
from tests.support.serving_adapters import SCORED, SETTINGS, assert_as_in_peft, generate, hold
from tests.support.tape import capturable_ops

LORA = {"enable_lora": True, "max_loras": 8, "max_lora_rank": 16}
PROMPTS = random_prompts([9, 1, 23, 5, 14, 3, 30, 7, 11, 6])
GREEDY = Sampling(max_tokens=6)


@pytest.fixture(scope="module")
def folders(tiny_folder, tmp_path_factory):
    """Eight adapters, between two requests for the base."""
    trained = [
        train_adapter(tiny_folder, tmp_path_factory.mktemp("adapter"), seed=seed, **settings)
        for seed, settings in enumerate(SETTINGS)
    ]
    return [None, *trained, None]


@pytest.fixture(scope="module")
def models(tiny_folder, folders):
    return models_of(tiny_folder, folders)


@pytest.fixture(scope="module")
def alone(lora_runner, folders):
    pairs = zip(folders, PROMPTS, strict=True)
    return [generate(lora_runner, [folder], [prompt])[0][0] for folder, prompt in pairs]


def assert_same_bits(answers, expected):
    for answer, wanted in zip(answers, expected, strict=True):
        assert answer.token_ids == wanted.token_ids
        np.testing.assert_array_equal(answer.logprobs.chosen, wanted.logprobs.chosen)


def assert_all_as_in_peft(answers, models):
    for each in zip(answers, PROMPTS, models, strict=True):
        assert_as_in_peft(*each)


def test_each_adapter_alone_gives_pefts_tokens(alone, models):
    assert_all_as_in_peft(alone, models)


def test_they_differ_from_the_base_and_from_each_other(lora_runner, folders):
    answers, _ = generate(lora_runner, folders[1:], [PROMPTS[0]] * 9, Sampling(max_tokens=12))
    assert len({tuple(answer.token_ids) for answer in answers}) == 9


@pytest.mark.parametrize("options", [{}, {"steps": 4}, {"max_num_batched_tokens": 13}], ids=str)
def test_eight_in_one_batch_beside_the_base_keep_every_bit(lora_runner, folders, alone, options):
    answers, driver = generate(lora_runner, folders, PROMPTS, **options)
    assert_same_bits(answers, alone)
    if "max_num_batched_tokens" not in options:
        assert max(np.count_nonzero(result.counts) for result in driver.results) == 10


def test_requests_for_the_base_have_the_bits_of_a_worker_without_lora(tiny_runner, alone):
    plain = Driver(tiny_runner).generate([PROMPTS[0], PROMPTS[-1]], SCORED)
    assert_same_bits([alone[0], alone[-1]], plain)


def test_an_adapter_that_was_paged_out_comes_back_the_same(lora_runner, folders, alone):
    _, driver = generate(lora_runner, folders, PROMPTS, max_loras=2, window=3)
    again = [
        driver.submit(prompt, SCORED, adapter=hold(lora_runner, folder))
        for folder, prompt in zip(folders, PROMPTS, strict=True)
    ]
    driver.finish()
    assert driver.planner.adapters.loads >= 14
    assert_same_bits(again, alone)


def test_new_files_change_nothing_until_read_and_then_miss_the_cache(
    lora_runner, folders, models, tmp_path
):
    driver, prompt = Driver(lora_runner), PROMPTS[6]
    old = hold(lora_runner, shutil.copytree(folders[1], tmp_path / "adapter"))
    shutil.copytree(folders[2], tmp_path / "adapter", dirs_exist_ok=True)
    digests = [old, old, hold(lora_runner, tmp_path / "adapter")]
    for digest, model, cached in zip(digests, [1, 1, 2], [0, 28, 0], strict=True):
        answer = driver.submit(prompt, GREEDY, adapter=digest)
        driver.finish()
        assert answer.cached_tokens == cached
        assert_as_in_peft(answer, prompt, models[model])


def test_padded_graphs_serve_adapters_loaded_after_their_capture(tiny_folder, folders, models):
    options = {"max_num_batched_tokens": 64, "max_num_seqs": 5}
    with closing(load_with_graphs(tiny_folder, "cpu", **LORA, **options)) as runner:
        forbid_eager_steps(runner)
        assert_all_as_in_peft(generate(runner, folders, PROMPTS, steps=3)[0], models)


@pytest.mark.slow
def test_a_whole_step_in_tritons_interpreter(tiny_folder, folders, models, monkeypatch):
    pytest.importorskip("triton", minversion="3.7", reason="older interpreters fail on NumPy 2.4")
    from gpu_worker.kernels.gpu.ops import TritonOps
    from tests.support.triton_modes import interpreting

    use_backends(monkeypatch, TritonOps(processors=3))
    chosen, sampling = (0, 1, 7, 8), replace(SCORED, max_tokens=1)
    with interpreting(), closing(load(tiny_folder, **LORA | {"max_loras": 3})) as runner:
        answers, _ = generate(runner, [folders[i] for i in chosen], [PROMPTS[3]] * 4, sampling)
    for answer, index in zip(answers, chosen, strict=True):
        assert_as_in_peft(answer, PROMPTS[3], models[index])


@pytest.mark.gpu
def test_adapters_give_pefts_tokens_on_a_gpu(tiny_folder, folders, models):
    with closing(load(tiny_folder, device="cuda", kernel_check="strict", **LORA)) as runner:
        for slots in (8, 2):
            answers, _ = generate(runner, folders, PROMPTS, steps=3, window=3, max_loras=slots)
            assert_all_as_in_peft(answers, models)


@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_drafts_are_checked_by_the_adapted_model(tiny_folder, folders, alone, drafter):
    method = {"spec_method": "ngram"} if drafter == "ngram" else {"spec_model": str(tiny_folder)}
    with closing(load(tiny_folder, spec_tokens=3, **LORA, **method)) as runner:
        answers, _ = generate(runner, folders, PROMPTS, drafts=[3, 1])
    assert_same_bits(answers, alone)
    if drafter == "model":  # it drafts for the base
        assert 0 < sum(a.accepted for a in answers) < sum(a.drafted for a in answers)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mtp", "eagle3"])
def test_a_head_drafts_beside_adapters(tmp_path, kind):
    if kind == "mtp":
        base, method = write_with_mtp(tmp_path / "base", "qwen3_5"), {"spec_method": "mtp"}
    else:
        base = write_checkpoint(tmp_path / "base")
        method = {"spec_model": str(write_eagle3(tmp_path / "head"))}
    folder = train_adapter(base, tmp_path / "adapter", target_modules=["down_proj", "lm_head"])
    with closing(load(base, **LORA, **method)) as runner:
        answers, _ = generate(runner, [folder, None], PROMPTS[:2], drafts=[2, 1])
    assert all(answer.drafted for answer in answers)
    for each in zip(answers, PROMPTS, models_of(base, [folder, None]), strict=False):
        assert_as_in_peft(*each)


@pytest.mark.slow
def test_a_step_that_stops_for_a_grammars_mask_keeps_the_heads_pair(worded_folder, tmp_path):
    folder = train_adapter(worded_folder, tmp_path, target_modules=["lm_head"], lora_alpha=64)
    with closing(load(worded_folder, **LORA)) as runner:
        driver, digest = Driver(runner), hold(runner, folder)
        driver.submit(PROMPTS[0], Sampling(max_tokens=12, grammar="start: /[a-f]{200}/"))
        answer = driver.submit(PROMPTS[2], replace(SCORED, max_tokens=12), adapter=digest)
        driver.finish()
    assert_as_in_peft(answer, PROMPTS[2], peft_model(worded_folder, folder))


def test_over_a_quantised_base(tmp_path, tiny_folder, folders):
    """Rounding leaves these weights as they are, so peft can run on the same ones."""
    base = shutil.copytree(tiny_folder, tmp_path / "base")
    rounded = {}
    for name, weight in load_file(base / "model.safetensors").items():
        if name.endswith("proj.weight"):
            step = 2.0 ** (weight.abs().amax(1, keepdim=True) / 127).log2().floor()
            codes = (weight / step).round().clamp(-127, 127)
            rounded[name] = codes * step
    edit_weights(base, add=rounded)
    models, settings = models_of(base, folders), {"quantization": "int8", **LORA}
    with capturable_ops(), closing(load(base, **settings)) as runner:  # PyTorch's kernels
        assert_all_as_in_peft(generate(runner, folders, PROMPTS)[0], models)

    # The native ones round activations, so there a near tie may go either way.
    with closing(load(base, **settings)) as runner:
        answers, _ = generate(runner, folders, PROMPTS)
    for answer, prompt, model in zip(answers, PROMPTS, models, strict=True):
        assert_as_in_peft(answer, prompt, model, tolerance=0.4, ties=True)
    for answer, prompt in zip(answers[1:-1], PROMPTS[1:-1], strict=True):
        with pytest.raises(AssertionError):  # even so loose a bound tells each from the base
            assert_as_in_peft(answer, prompt, models[0], tolerance=0.4, ties=True)
    with closing(load(base, quantization="int8")) as runner:
        assert_same_bits(answers[:1], Driver(runner).generate(PROMPTS[:1], SCORED))


def test_the_transformers_fallback_refuses_the_flag(tmp_path):
    with pytest.raises(StartupError, match=r"olmo2 runs through transformers.*--enable-lora"):
        load(write_checkpoint(tmp_path, "olmo2"), **LORA)


def test_slots_that_do_not_fit_name_their_flags(tiny_folder, monkeypatch):
    monkeypatch.setattr("gpu_worker.lora.slots.available_memory", lambda: 1000)
    with pytest.raises(StartupError, match="lower --max-loras or --max-lora-rank"):
        load(tiny_folder, **LORA)


@pytest.mark.parametrize(("slot", "match"), [(8, "slot beyond the 8"), (0, "does not hold")])
def test_a_plan_may_load_only_what_is_held_into_a_slot_that_exists(lora_runner, slot, match):
    plan = dummy_plan(lora_runner.spec, GREEDY, [0], [1])
    with pytest.raises(ValueError, match=match):
        lora_runner.launch(replace(plan, adapter_loads=[AdapterLoad(slot=slot, digest="none")]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "router"), [("mixtral", "gate"), ("granitemoe", "router"), ("hy_v3", "gate")]
)
def test_modules_that_transformers_renames(tmp_path, family, router):
    base, one_layer = write_checkpoint(tmp_path / "base", family), r".*\.1\..*(q|shared.*up)_proj"
    targets = {"target_modules": one_layer, "target_parameters": [f"{router}.weight"]}
    folder = train_adapter(base, tmp_path / "adapter", **targets)
    with closing(load(base, **LORA)) as runner:
        answers, _ = generate(runner, [folder], [PROMPTS[2]])
    assert_as_in_peft(answers[0], PROMPTS[2], peft_model(base, folder))


QUICK = ("phi3",)


@pytest.mark.parametrize("family", slow_except(QUICK, FAMILIES))
def test_every_linear_layer_of_every_family(tmp_path, family):
    base = write_checkpoint(tmp_path / "base", family)
    model = reference_model(base)
    names = {module: name for name, module in model.named_modules()}
    text = [*model.get_decoder().modules(), model.get_output_embeddings()]
    targets = [names[each] for each in text if isinstance(each, torch.nn.Linear)]
    targets = [name for name in targets if not name.endswith("kv_b_proj")]
    targets.append(names[model.get_input_embeddings()])
    folder = train_adapter(base, tmp_path / "adapter", steps=2, target_modules=targets)
    with closing(load(base, **LORA)) as runner:
        answers, _ = generate(runner, [folder, None], [PROMPTS[2]] * 2)
    assert_as_in_peft(answers[1], PROMPTS[2], model)
    # A random delta net magnifies the rounding of the native kernel's 16-bit pairs.
    assert_as_in_peft(answers[0], PROMPTS[2], peft_model(model, folder), tolerance=3e-3)
    assert np.abs(answers[0].prompt_logprobs.chosen - answers[1].prompt_logprobs.chosen).max() > 0.1
