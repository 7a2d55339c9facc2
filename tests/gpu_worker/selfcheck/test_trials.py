"""What is timed for a model."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from gpu_worker.checkpoint.families import FAMILIES
from gpu_worker.distributed.group import Group
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.pytorch.ops import TorchOps
from gpu_worker.kernels.select import find_backends
from gpu_worker.selfcheck.attention_cases import PIECE_TOKENS, attention_case
from gpu_worker.selfcheck.case import TOLERANCES, Inputs, worst_error
from gpu_worker.selfcheck.quantized_cases import GPU_TOKENS
from gpu_worker.selfcheck.shapes import AttentionShape, LinearShape, shapes_of
from gpu_worker.selfcheck.tuning import tune
from octavo.bench.presets import SHAPES
from tests.support.forms import FORMS

pytest.importorskip("triton")

from gpu_worker.kernels.gpu.choices import Choices
from gpu_worker.kernels.gpu.linear import Matrix, product_choice
from gpu_worker.kernels.gpu.ops import TritonOps
from gpu_worker.kernels.gpu.quantized_linear import TILED_TOKENS
from gpu_worker.selfcheck.trials import trials
from tests.support.triton_modes import interpreting


def shapes_for(raw):
    return shapes_of(FAMILIES[raw["model_type"]](raw), Group.single(), torch.bfloat16, 16)


def test_the_router_is_not_timed_so_that_all_ranks_choose_the_same_experts():
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    shapes = shapes_for(SHAPES["qwen0.6b"] | experts | {"model_type": "qwen3_moe"})
    inputs = Inputs(shapes, torch.device("cpu"), thorough=False)
    timed = [trial.choice for trial in trials(TritonOps(processors=1), inputs)]
    outputs = {
        each.name: product_choice(Matrix(each.outputs, each.inputs, shapes.dtype), 1)
        for each in shapes.of(LinearShape)
    }
    assert [name for name in outputs if outputs[name] in timed] == ["output", "head"]
    assert "router" in outputs


@pytest.mark.slow
@torch.inference_mode()
def test_each_quantised_trial_reaches_the_choice_that_it_makes():
    small = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 32, "head_dim": 16}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    shapes = replace(shapes_for(SHAPES["llama8b"] | small), dtype=torch.float16)
    shapes = replace(shapes, forms=(FORMS["W8A8"],), table_forms=(FORMS["Q6_K"],))
    ops, consulted = TritonOps(processors=1), []
    timed = list(trials(ops, Inputs(shapes, torch.device("cpu"), thorough=False)))
    timed = [trial for trial in timed if trial.kernel is Kernel.QUANTIZED_LINEAR]
    assert len(timed) == 5 * 5  # four layers and the head, by five sizes of batch

    def last_candidate(self, choice):
        consulted.append(choice)
        return choice.candidates[-1]

    with interpreting(), mock.patch.object(Choices, "__getitem__", last_candidate):
        for trial in timed[:5] + timed[-5:]:
            [case] = trial.cases()
            consulted.clear()
            assert worst_error(case.run(), case.expected) < TOLERANCES[torch.float16], case.name
            assert set(consulted) == {trial.choice}


def test_the_start_up_check_has_a_case_for_every_quantised_way():
    reached = [next((most for most in TILED_TOKENS if n <= most), None) for n in GPU_TOKENS]
    assert reached == [*TILED_TOKENS, None]


def test_the_reference_takes_a_long_chunk_in_pieces_and_gives_the_same():
    small = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    inputs = Inputs(shapes_for(SHAPES["qwen0.6b"] | small), torch.device("cpu"), thorough=False)
    chunks = [(2 * PIECE_TOKENS + 3, 2 * PIECE_TOKENS + 40), (PIECE_TOKENS, PIECE_TOKENS)]
    [shape] = inputs.shapes.of(AttentionShape)
    case = attention_case(TorchOps(), inputs, "long", shape, [(2, 9)], chunks)
    assert worst_error(case.run(), case.expected) < TOLERANCES[torch.bfloat16]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
@torch.inference_mode()
def test_every_candidate_that_runs_on_this_card_is_right(shape, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    device = torch.device("cuda")
    assert tune(find_backends(device), [shapes_for(SHAPES[shape])], device) == {}
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []
    assert list(tmp_path.glob("octavo/tuning/*/*"))
