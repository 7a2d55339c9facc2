"""Runs requests for adapters through a real engine, to compare them with peft."""

import numpy as np
import torch
from safetensors.torch import save_file

from octavo_core.protocol.request import Sampling
from tests.support.checkpoints import edit_config
from tests.support.driving import Driver

SCORED = Sampling(max_tokens=6, logprobs=0, prompt_logprobs=0)
# Between them they use every setting that is honoured.
SETTINGS = [
    {},
    {"r": 16, "lora_alpha": 16, "use_rslora": True},
    {"r": 1, "target_modules": ["q_proj", "v_proj"], "lora_alpha": 16},
    {"rank_pattern": {"k_proj": 7, r"layers\.1\.mlp\..*": 2}, "alpha_pattern": {"o_proj": 30}},
    {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": [0, 2], "r": 9},
    {"target_modules": r".*\.(gate|up)_proj", "exclude_modules": r".*\.0\..*", "lora_alpha": 20},
    {"target_modules": ["lm_head", "o_proj"], "lora_alpha": 32},
    {"target_modules": ["embed_tokens", "up_proj"], "r": 5},
]


def hold(engine, folder):
    """Have the engine read an adapter, and return its digest. No folder is the base model."""
    if folder is None:
        return ""
    reply = engine.adapters.read(str(folder), trusted=True)
    assert not reply.error, reply.error
    return reply.spec.digest


def generate(engine, folders, prompts, sampling=SCORED, **options):
    """Request i has the adapter in folders[i]. `options` are the driver's."""
    driver, digests = Driver(engine, **options), {each: hold(engine, each) for each in {*folders}}
    answers = [
        driver.submit(prompt, sampling, adapter=digests[folder])
        for folder, prompt in zip(folders, prompts, strict=True)
    ]
    driver.finish()
    return answers, driver


@torch.inference_mode()
def assert_as_in_peft(answer, prompt, model, tolerance=1e-3, ties=False):
    """Each token is the model's greedy one, and each reported logprob is the model's."""
    text = torch.tensor([*prompt, *answer.token_ids])
    logprobs = model(input_ids=text[None, :-1], use_cache=False).logits[0].log_softmax(1)
    expected = logprobs.gather(1, text[1:, None])[:, 0]
    behind = (logprobs.amax(1) - expected)[len(prompt) - 1 :]
    assert behind.max() <= (tolerance if ties else 0), answer
    if answer.logprob_parts:
        np.testing.assert_allclose(
            answer.logprobs.chosen, expected[len(prompt) - 1 :], atol=tolerance
        )
    if answer.prompt_logprobs:
        np.testing.assert_allclose(
            answer.prompt_logprobs.chosen, expected[: len(prompt) - 1], atol=tolerance
        )


def write_random_adapter(runner, folder, rank=16, seed=0, modules="model.layers."):
    """Untrained float32 weights in peft's files, for the runner's modules that begin so."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, (outputs, inputs) in runner.lora.base.modules.items():
        for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            if name.startswith(modules):
                values = 0.01 * torch.randn(shape, generator=generator)
                tensors[f"base_model.model.{name}.lora_{factor}.weight"] = values
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    edit_config(folder, name="adapter_config.json", peft_type="LORA", r=rank, lora_alpha=rank)
    return folder
