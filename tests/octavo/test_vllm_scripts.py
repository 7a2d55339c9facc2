"""Offline scripts as they are written for vLLM, with only the import changed."""

import json
import pickle

import pytest
import torch

from octavo import (
    LLM,
    ContextTooLong,
    InvalidRequest,
    LoRARequest,
    SamplingParams,
    StartupError,
    StructuredOutputsParams,
    TextPrompt,
    TokensPrompt,
)
from tests.support.checkpoints import greedy, reference_model, write_checkpoint
from tests.support.openai_api import user

CONTEXT = 96
TEMPLATE = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
ONE = SamplingParams(max_tokens=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = write_checkpoint(tmp_path_factory.mktemp("model"), vocab_size=49152)
    (path / "generation_config.json").write_text('{"temperature": 0.75, "top_k": 40}')
    # Remote code that would leave a trace if it were run.
    (path / "remote.py").write_text(f"open({str(path / 'ran')!r}, 'w')")
    config = json.loads((path / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}
    (path / "config.json").write_text(json.dumps(config))
    return path


def load(folder, **more):
    return LLM(
        model=folder,
        tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct",
        tokenizer_mode="auto",
        trust_remote_code=True,
        dtype=torch.float32,
        quantization=None,
        enable_lora=False,
        kv_cache_dtype="auto",
        swap_space=4,
        cpu_offload_gb=0,
        disable_log_stats=True,
        max_logprobs=20,
        max_num_seqs=None,
        limit_mm_per_prompt={"image": 0},
        max_model_len=CONTEXT,
        device="cpu",
        num_gpu_blocks_override=64,
        enforce_eager=True,
        kernel_check="off",
        **more,
    )


@pytest.fixture(scope="module")
def llm(folder):
    with load(folder) as llm:
        yield llm


def test_a_script_that_applies_the_template_itself_gets_transformers_tokens(llm, folder):
    tokenizer = llm.get_tokenizer()
    text = tokenizer.apply_chat_template(user("Hi"), tokenize=False, add_generation_prompt=True)
    ids = tokenizer(text).input_ids
    params = SamplingParams(temperature=0, max_tokens=4, best_of=1, detokenize=False)
    prompts = [text, TextPrompt(prompt=text), TokensPrompt(prompt_token_ids=ids)]
    results = llm.generate(prompts, sampling_params=params, lora_request=None)
    results += llm.chat(user("Hi"), params, chat_template=None, chat_template_content_format="auto")
    expected = greedy(reference_model(folder), ids, 4)
    assert [result.outputs[0].token_ids for result in results] == [expected] * 4
    assert [result.prompt for result in results] == [text, text, None, text]
    assert results[0].outputs[0].finished() and results[0].metrics is None
    assert not (folder / "ran").exists()


def test_a_template_for_one_call_does_not_outlast_it(llm):
    assert llm.chat(user("Hi"), ONE, chat_template=TEMPLATE)[0].prompt == "[Hi]"
    assert "<|im_start|>user\nHi" in llm.chat(user("Hi"), ONE)[0].prompt


def test_the_llms_seed_repeats_a_script_and_its_template_reaches_the_tokenizer(folder, caplog):
    def draws():
        with load(folder, seed=7, chat_template=TEMPLATE) as llm:
            assert llm.get_tokenizer().apply_chat_template(user("Hi"), tokenize=False) == "[Hi]"
            results = llm.generate(["Hi", "Hi"], SamplingParams(max_tokens=8, temperature=50))
        return [result.outputs[0].token_ids for result in results]

    first, second = draws()
    assert first != second and draws() == [first, second]
    note = "trust_remote_code has no effect: Octavo never runs code from a model's repository."
    assert caplog.messages.count(note) == 2


def test_default_parameters_can_be_read_changed_and_copied(llm):
    params = llm.get_default_sampling_params()
    assert (params.temperature, params.top_k, params.max_tokens) == (0.75, 40, None)
    params.max_tokens, params.stop = 3, ["never"]
    copy = params.clone()
    copy.stop.append("nor this")
    assert pickle.loads(pickle.dumps(params)) == params != copy
    assert len(llm.generate("Hi", params)[0].outputs[0].token_ids) == 3
    with pytest.raises(AttributeError, match="no field called max_token"):
        params.max_token = 5
    assert hash(SamplingParams(seed=1)) == hash(SamplingParams(seed=1))


def test_structured_outputs_bind_the_reply_and_equal_our_own_fields(llm):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    assert llm.generate("Hi", params)[0].outputs[0].text in ("yes", "no")
    params.structured_outputs = StructuredOutputsParams(json={"const": 7})
    assert params == SamplingParams(json_schema={"const": 7})
    assert SamplingParams(guided_decoding={"grammar": "g"}) == SamplingParams(lark_grammar="g")


def test_a_bad_word_is_forbidden_with_and_without_its_space(llm):
    cat, spaced_cat, dog = (llm.tokenize(text)[0] for text in ("cat", " cat", "dog"))
    params = SamplingParams(max_tokens=3, temperature=0, logprob_token_ids=[cat, dog])
    params.logit_bias = {cat: 100, spaced_cat: 75, dog: 50}
    assert llm.generate("Hi", params)[0].outputs[0].text == "catcatcat"
    params.bad_words = ["cat"]
    [output] = llm.generate("Hi", params)[0].outputs
    assert output.text == "dogdogdog"
    assert {token: each.rank for token, each in output.logprobs[0].items()} == {
        dog: None,
        cat: None,
    }


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"allowed_token_ids": [49152]}, "allowed_token_ids: token ids must be from 0"),
        ({"allowed_token_ids": range(1025)}, "allowed_token_ids: .*the limit is 1024"),
        ({"allowed_token_ids": [7], "stop_token_ids": [7], "min_tokens": 1}, "must leave a token"),
        ({"allowed_token_ids": [7], "regex": "a"}, "cannot be combined with structured output"),
        ({"logprob_token_ids": range(21)}, "logprob_token_ids: .*the limit is 20"),
        ({"bad_words": "cat"}, "bad_words: must be a list"),
        ({"bad_words": [""]}, "bad_words: a word may not be empty"),
        ({"bad_words": ["a"] * 257}, "bad_words: .*the limit is 256"),
        ({"bad_words": ["7" * 600]}, "bad_words: .*1201 tokens; the limit is 1024"),
    ],
)
def test_bad_lists_of_tokens_are_refused(llm, given, words):
    with pytest.raises(InvalidRequest, match=words):
        llm.generate("Hi", SamplingParams(**given))


def test_max_tokens_past_the_context_stops_at_its_end(llm):
    params = SamplingParams(max_tokens=20, ignore_eos=True)
    outputs = [each.outputs[0] for each in llm.generate([[5], [5] * (CONTEXT - 3)], params)]
    assert [len(each.token_ids) for each in outputs] == [20, 3]
    assert outputs[1].finish_reason == "length"
    with pytest.raises(ContextTooLong):
        llm.generate([5] * CONTEXT, params)


def test_tokenization_kwargs_truncate(llm):
    [result] = llm.generate([4, 5, 6], ONE, tokenization_kwargs={"truncate_prompt_tokens": 2})
    assert result.prompt_token_ids == [5, 6]


def test_reset_prefix_cache_forgets_every_prompt(llm):
    def cached():
        return llm.generate(list(range(100, 140)), ONE)[0].num_cached_tokens

    assert (cached(), cached(), llm.reset_prefix_cache(), cached()) == (0, 32, True, 0)


@pytest.mark.parametrize(
    ("kind", "words", "call"),
    [
        (StartupError, "^max_loras must be at least 1", lambda _: LLM("m", max_loras=0)),
        (StartupError, "^quantization .*bitsand", lambda _: LLM("m", quantization="bitsandbytes")),
        (StartupError, "^dtype must be one of", lambda _: LLM("m", dtype="int4")),
        (StartupError, "^hf_overrides must be a JSON", lambda _: LLM("m", hf_overrides=print)),
        (StartupError, "one replica", lambda _: LLM("m", data_parallel_size=2)),
        (StartupError, "the whole job", lambda _: LLM("m", role="prefill")),
        (StartupError, "for a scheduler", lambda _: LLM("m", max_image_memory=64)),
        (
            StartupError,
            "kv_disk_path needs enable_prefix_caching",
            lambda _: LLM("m", kv_disk_path="kv", enable_prefix_caching=False),
        ),
        (InvalidRequest, "^best_of: asks for", lambda _: SamplingParams(best_of=2)),
        (InvalidRequest, "custom logits", lambda _: SamplingParams(logits_processors=[print])),
        (
            InvalidRequest,
            "combined",
            lambda _: SamplingParams(regex="a", guided_decoding={"regex": "b"}),
        ),
        (TypeError, "max_new_tokens", lambda _: SamplingParams(max_new_tokens=1)),
        (InvalidRequest, "LoRARequest", lambda llm: llm.generate("Hi", lora_request=object())),
        (
            InvalidRequest,
            "enable_lora=True",
            lambda llm: llm.generate("Hi", lora_request=LoRARequest("a", 1, "a")),
        ),
        (TypeError, "'stream'", lambda llm: llm.chat(user("Hi"), stream=True)),
        (
            InvalidRequest,
            "takes no images",
            lambda llm: llm.generate({"prompt": "Hi", "multi_modal_data": {"image": b"a"}}),
        ),
        (
            InvalidRequest,
            "padding",
            lambda llm: llm.generate("Hi", tokenization_kwargs={"padding": 1}),
        ),
        (InvalidRequest, "^chat_template", lambda llm: llm.chat(user("Hi"), chat_template="{% x")),
        (AttributeError, "other than embed and score, which", lambda llm: llm.classify("Hi")),
        (InvalidRequest, "makes embeddings, but .* generates text", lambda llm: llm.embed("Hi")),
    ],
)
def test_what_is_lacking_is_named(llm, kind, words, call):
    with pytest.raises(kind, match=words):
        call(llm)


def test_an_empty_whitespace_pattern_is_not_taken_for_none():
    constraint = StructuredOutputsParams(json_object=True, whitespace_pattern="")
    with pytest.raises(InvalidRequest, match="whitespace in JSON"):
        SamplingParams(structured_outputs=constraint)
