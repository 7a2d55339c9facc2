"""`LLM` with adapters that peft trained, against peft's own tokens."""

import shutil

import pytest

from gpu_worker.checkpoint.hub import fetch_tokenizer
from octavo import LLM, InvalidRequest, LoRARequest, SamplingParams, StartupError
from tests.support.adapters import peft_tokens, train_adapter
from tests.support.checkpoints import write_checkpoint
from tests.support.fake_engine import MODEL, VOCAB_SIZE

PROMPT = list(range(1000, 1020))  # with one full block
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
SETTINGS = {"device": "cpu", "num_gpu_blocks_override": 64, "max_num_seqs": 8}
SETTINGS |= {"enable_lora": True, "max_loras": 2, "max_cpu_loras": 2, "max_lora_rank": 8}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "vocab_size": VOCAB_SIZE}
    folder = tmp_path_factory.mktemp("model")
    return write_checkpoint(folder, tokenizer=fetch_tokenizer(MODEL), **sizes)


@pytest.fixture(scope="module")
def tuned(model):
    """peft's tokens by request, and the base model's under None."""
    requests = [
        LoRARequest(
            f"tune-{seed}", seed, train_adapter(model, model / str(seed), seed=seed, r=seed)
        )
        for seed in range(1, 5)
    ]
    expected = {
        each: peft_tokens(model, each and each.path, [PROMPT], 6)[0] for each in (*requests, None)
    }
    assert len(set(map(tuple, expected.values()))) == len(expected)
    return expected


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, **SETTINGS) as llm:
        yield llm


def tokens(results):
    return [result.outputs[0].token_ids for result in results]


def assert_all_in_one_call(llm, tuned):
    requests = [*tuned, *tuned]  # more than the slots, and than host memory holds
    results = llm.generate([PROMPT] * len(requests), GREEDY, lora_request=requests)
    assert tokens(results) == [tuned[each] for each in requests]
    assert [result.lora_request for result in results] == requests


def test_each_prompt_may_have_its_own_adapter(llm, tuned):
    assert_all_in_one_call(llm, tuned)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_several_ranks_page_the_same_adapters(model, tuned, layout):
    with LLM(model, **SETTINGS, **{layout: 2}) as llm:
        with pytest.raises(InvalidRequest, match="adapter_config"):
            llm.generate(PROMPT, lora_request=LoRARequest("bad", 9, model))
        assert_all_in_one_call(llm, tuned)


def test_one_adapter_serves_a_whole_chat(llm, model, tuned):
    request = next(iter(tuned))
    chats = [[{"role": "user", "content": text}] for text in ("Hi", "Why?")]
    results = llm.chat(chats, GREEDY, lora_request=request)
    prompts = [result.prompt_token_ids for result in results]
    assert tokens(results) == peft_tokens(model, request.path, prompts, 6)


def test_new_files_under_a_name_are_read_when_asked_and_find_none_of_the_old_cache(
    llm, model, tuned, tmp_path
):
    def run(**options):
        request = LoRARequest("tune", 1, tmp_path, **options)
        [result] = llm.generate(PROMPT, GREEDY, lora_request=request)
        return result.outputs[0].token_ids, result.num_cached_tokens

    old, new, *_ = tuned
    llm.reset_prefix_cache()
    shutil.copytree(old.path, tmp_path, dirs_exist_ok=True)
    assert run() == (tuned[old], 0)
    shutil.copytree(new.path, tmp_path, dirs_exist_ok=True)
    assert run() == (tuned[old], 16)
    assert run(load_inplace=True) == (tuned[new], 0)


def test_mistakes_are_named_and_leave_it_usable(llm, model, tuned, tmp_path):
    wide = train_adapter(model, tmp_path / "wide", r=9)
    for given, words in [
        (LoRARequest("wide", 1, wide), "wide: .* max_lora_rank"),
        (LoRARequest("absent", 1, tmp_path / "absent"), "is not a folder"),
        (LoRARequest("none", 1, None), "lora_path"),
        ([None, None], "has 2 items for 1 prompts"),
    ]:
        with pytest.raises(InvalidRequest, match=f"^lora_request: .*{words}"):
            llm.generate([PROMPT], GREEDY, lora_request=given)
    assert tokens(llm.generate(PROMPT, GREEDY)) == [tuned[None]]
    with pytest.raises(StartupError, match="give generate or chat a lora_request"):
        LLM(model, enable_lora=True, lora_modules=["a=b"])
