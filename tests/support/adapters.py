"""LoRA adapters that peft trains and saves, and peft's answers for them."""

import warnings
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_config, greedy, reference_model

ADAPTER_WEIGHTS = "adapter_model.safetensors"


def train_adapter(base, folder, *, seed=0, steps=3, texts=None, rate=2e-2, **config):
    """Train on lists of token ids of one length, by default random ones, and save to `folder`.

    `config` is for `LoraConfig`. On a checkpoint from `write_checkpoint` the defaults take a
    fraction of a second, and each seed gives its own tokens. A real model needs a `rate` near 1e-3.
    """
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | config
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.manual_seed(seed)
        model = get_peft_model(reference_model(base), LoraConfig(**settings))
        vocab_size = model.get_input_embeddings().weight.shape[0]
        tokens = torch.tensor(texts) if texts else torch.randint(vocab_size, (2, 12))
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
        for _ in range(steps):
            model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(folder)
    return Path(folder)


def peft_model(base, adapter):
    """`base` is a folder, or a model of transformers', which this changes."""
    model = base if isinstance(base, torch.nn.Module) else reference_model(base)
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(model, str(adapter)).eval()


def models_of(base, folders):
    """For each adapter. No folder is the base model."""
    return [peft_model(base, folder) if folder else reference_model(base) for folder in folders]


def peft_tokens(base, adapter, prompts, count):
    """The greedy tokens after each prompt. With no adapter, those of the base."""
    model = peft_model(base, adapter) if adapter else reference_model(base)
    return [greedy(model, prompt, count) for prompt in prompts]


def edit_adapter_config(folder, **changes):
    edit_config(folder, name="adapter_config.json", **changes)


def edit_adapter_weights(folder, edit):
    """`edit` takes the tensors by name, and returns those to save."""
    path = Path(folder) / ADAPTER_WEIGHTS
    save_file(edit({name: tensor.clone() for name, tensor in load_file(path).items()}), path)
