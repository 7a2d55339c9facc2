"""The start-up check calls each kernel as a model's layers do, and notices an option left out."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
import torch

from gpu_worker.checkpoint.checkpoint import open_checkpoint
from gpu_worker.checkpoint.config import QueryScale, Rope
from gpu_worker.checkpoint.families import FAMILIES as READERS
from gpu_worker.distributed.group import Group
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.models.head_loader import load_head
from gpu_worker.models.loader import load_model
from gpu_worker.selfcheck.head_shapes import with_head
from gpu_worker.selfcheck.kernels import check_kernel
from gpu_worker.selfcheck.shapes import shapes_of
from gpu_worker.speculation.pairing import open_head
from octavo_core.settings.worker import WorkerSettings
from tests.support.checkpoints import FAMILIES, SIZES, edit_weights, write_checkpoint
from tests.support.draft_heads import write_eagle3, write_with_mtp
from tests.support.logits import CPU, paged_logits, random_texts
from tests.support.marks import slow_except
from tests.support.opening import opened


def kind(tensor):
    return None if tensor is None else (tuple(tensor.shape), tensor.dtype)


def rope_call(qkv, cos_sin, cache, batch, norm=None, parts="qkv", scales=None, spread=False):
    weights = norm and (kind(norm.query_weight), kind(norm.key_weight))
    options = norm and (norm.values, norm.mean_squares is None), parts, scales is None, spread
    return qkv.shape[1], qkv.stride(0), cos_sin.shape[1], cache.kv_heads, weights, options


# What sets one call of an operation apart from another, but for its number of tokens.
SIGNATURES = {
    "prepare_linear": lambda weight, bias=None, wide=False: (kind(weight), bias is None, wide),
    "rms_norm": lambda x, weight, *_: (x.shape[1], kind(weight)),
    "sum_squares": lambda x, widths, _: widths,
    "act_and_mul": lambda gate, x, activation: (gate.shape[1], x.shape[1], activation),
    "soft_cap": lambda x, cap: (x.shape[1], cap),
    "rope_and_store": rope_call,
    "attention": lambda queries, cache, batch, spec: (
        (*queries.shape[1:], cache.kv_heads),
        replace(spec, sinks=kind(spec.sinks)),
    ),
}


def intercepted(methods, intercept):
    """The native kernels, where `intercept(name, arguments)` gives the arguments that they get."""
    ops = NativeOps.build(threads=1)
    for name in methods:
        right = getattr(ops, name)
        setattr(ops, name, lambda *args, name=name, right=right: right(*intercept(name, args)))
    return ops


def spying(calls):
    return intercepted(SIGNATURES, lambda op, args: calls.add((op, SIGNATURES[op](*args))) or args)


class LoneRank(Group):
    """A fake group, whose other ranks have what this one has."""

    def _sum(self, partial):
        return partial

    def _gather(self, own):
        return [own] * self.tp_size


@pytest.mark.parametrize("family", slow_except(["minimax_m2"], FAMILIES))
@torch.inference_mode()
def test_every_call_of_a_family_is_among_the_cases(tmp_path, family):
    checkpoint = opened(write_checkpoint(tmp_path, family))
    served, group = set(), LoneRank(rank=1, tp_size=2)
    model = load_model(checkpoint, spying(served), CPU, torch.bfloat16, group)
    paged_logits([model], random_texts([10]))
    assert_checked(served, [shapes_of(checkpoint.config, group, torch.bfloat16, 16)])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mtp", "eagle3"])
@torch.inference_mode()
def test_every_call_of_a_head_is_among_the_cases(tmp_path, method):
    name, settings = str(write_with_mtp(tmp_path, "deepseek_v3")), WorkerSettings(spec_method="mtp")
    if method == "eagle3":
        own = write_eagle3(tmp_path / "head", norm_before_fc=True)
        edit_weights(own, add={"input_norm.weight": torch.ones(3 * SIZES["hidden_size"])})
        settings = WorkerSettings(spec_method=method, spec_model=str(own))
    served, group = set(), LoneRank(rank=1, tp_size=2)
    checkpoint = open_checkpoint(name, settings)
    place = spying(served), CPU, torch.bfloat16, group
    model, source = load_model(checkpoint, *place), open_head(name, checkpoint, settings, group)
    head, inputs = load_head(source, checkpoint, model, *place, 16), len(source.config.aux_layers)

    def forward(batch, caches, hidden):
        return head.forward(batch, caches, head.features(hidden.repeat(1, inputs or 1), batch))

    stage = SimpleNamespace(cache_specs=head.cache_specs, forward=forward, logits=head.logits)
    paged_logits([model, stage], random_texts([10]))
    target = shapes_of(checkpoint.config, group, torch.bfloat16, 16)
    assert_checked(served, with_head(target, source.config))


def assert_checked(served, models):
    ops = spying(checked := set())
    for shapes, kernel in product(models, set(Kernel) - {Kernel.BATCH, Kernel.SAMPLING}):
        assert [each for each in check_kernel(kernel, ops, shapes, CPU) if each.problem] == []
    assert served and served - checked == set()


def changing(index, change):
    return lambda _, args: (*args[:index], change(args[index]), *args[index + 1 :])


# An option of the last layer alone, the operation that it reaches, and a way to get it wrong.
FAULTS = {
    "sinks": ({"sinks": True}, "attention", changing(3, lambda spec: replace(spec, sinks=None))),
    "cap": ({"softcap": 50.0}, "attention", changing(3, lambda spec: replace(spec, softcap=None))),
    "value norm": (
        {"qk_norm": "head", "value_norm": True},
        "rope_and_store",
        changing(4, lambda norm: norm and replace(norm, values=False)),
    ),
    "projection norm": (
        {"qk_norm": "projection"},
        "sum_squares",
        changing(2, lambda factors: factors[::-1]),
    ),
    "query scale": (
        {"query_scale": QueryScale(0.1, 8)},
        "rope_and_store",
        changing(6, lambda _: None),
    ),
    "spread rope": (
        {"rope": Rope(kind="default", theta=1e4, dim=16, still=6)},
        "rope_and_store",
        changing(7, lambda _: False),
    ),
    "two-way window": (
        {"two_way": True, "window": 32},
        "attend_two_way",
        changing(3, lambda spec: replace(spec, window=33)),
    ),
    "output gate": ({"output_gate": True}, "act_and_mul", changing(2, lambda _: "silu")),
}


@pytest.mark.parametrize("fault", FAULTS)
@torch.inference_mode()
def test_a_kernel_that_is_wrong_for_the_last_layer_alone_fails(fault):
    options, method, intercept = FAULTS[fault]
    [kernel], ops = (x for x in Kernel if method in x.value), intercepted([method], intercept)

    def problems(config):
        shapes = shapes_of(config, Group.single(), torch.bfloat16, 16)
        return [each.problem for each in check_kernel(kernel, ops, shapes, CPU) if each.problem]

    plain = READERS["llama"](SIZES | {"model_type": "llama"})
    *others, last = plain.mixers
    assert problems(plain) == []
    found = problems(replace(plain, mixers=(*others, replace(last, **options))))
    assert found and all("an error of" in problem for problem in found)
