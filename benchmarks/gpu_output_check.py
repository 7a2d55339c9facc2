"""Checks tokens from a timed run against transformers' model with the same random weights.

Random weights give nearly tied logits, so two right engines soon choose different tokens. Each
answer is therefore fed to transformers as it stands, and each token is judged by the logits that
transformers gives at its position. Attention is nearly flat under such weights, so this finds
gross faults only. Fine ones are for the `gpu` tests.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from gpu_worker.checkpoint.checkpoint import open_checkpoint
from gpu_worker.checkpoint.weights import DummyWeights
from gpu_worker.quantization.choose import choose_format
from gpu_worker.quantization.format import StoredMatrix
from octavo_core.settings.worker import WorkerSettings


class Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    temperature: float


@torch.no_grad()
def dummy_reference(folder: str, device: torch.device, dtype: torch.dtype) -> Any:
    """Dummy weights are seeded by name, so on one kind of device these are the server's own.

    Quantised ones are given to transformers as floats.
    """
    config = AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    format = choose_format(open_checkpoint(folder, WorkerSettings(load_format="dummy")))
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")
    weights = DummyWeights(device, dtype)
    for name, parameter in model.named_parameters():
        matrix = None
        if format and parameter.dim() == 2:
            outputs, inputs = parameter.shape
            stored = StoredMatrix(name.removesuffix(".weight"), outputs, inputs, range(outputs))
            matrix = format.read(stored, weights)
        if matrix:
            parameter.copy_(matrix.dequantize())
        else:
            weights.read_into(parameter, name, tuple(parameter.shape))
    return model.eval()


def greedy_shortfall(model: Any, answers: Iterable[Answer]) -> float:
    """The most that a chosen logit lies below the best, in standard deviations of the logits.

    It is 0 for the best token, and above 4 for most of a vocabulary of 100,000.
    """
    shortfalls = []
    for answer in answers:
        logits, chosen = _logits(model, answer)
        gaps = logits.amax(1) - logits.gather(1, chosen)[:, 0]
        # Divided on the host, so that a device that gives only zeros scores NaN and fails.
        shortfalls.append(gaps.cpu() / logits.std(1).cpu())
    return float(torch.cat(shortfalls).max())


def sampling_bias(model: Any, answers: Iterable[Answer]) -> float:
    """How far the tokens' total log-probability is from its expectation, in standard deviations."""
    excess, variance = torch.zeros(2)
    for answer in answers:
        logits, chosen = _logits(model, answer)
        logprobs = (logits / answer.temperature).log_softmax(1)
        centred = logprobs - (logprobs.exp() * logprobs).sum(1, keepdim=True)
        excess = excess + centred.gather(1, chosen).sum().cpu()
        variance = variance + (logprobs.exp() * centred.square()).sum().cpu()
    return float(excess.abs() / variance.sqrt())


@torch.inference_mode()
def _logits(model: Any, answer: Answer) -> tuple[Tensor, Tensor]:
    """At each generated token: [tokens, vocabulary] float32, and the tokens as [tokens, 1]."""
    text = torch.tensor([answer.prompt + answer.tokens], device=model.device)
    output = model(text[:, :-1], use_cache=False, logits_to_keep=len(answer.tokens))
    return output.logits[0].float(), text[0, len(answer.prompt) :, None]
