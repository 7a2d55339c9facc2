"""Sampling under grammars, on a random model that has no wish of its own to write JSON."""

import json
import re

import pytest
from jsonschema import Draft202012Validator

from octavo import LLM, SamplingParams
from tests.support.checkpoints import write_checkpoint
from tests.support.fake_engine import EOS, VOCAB_SIZE
from tests.support.schemas import SCHEMAS
from tests.support.texts import smollm, smollm_folder

SAMPLES = 4
OTHERS = [
    ({"regex": r"(\d{1,3}\.){2}[é-ü]+"}, r"([0-9]{1,3}\.){2}[é-ü]+"),
    ({"choice": ["yes", "no way", "日本"]}, "yes|no way|日本"),
    ({"lark_grammar": 'start: "[" N ("+" N)* "]"\nN: /[1-9]/'}, r"\[[1-9](\+[1-9])*\]"),
]


def params(seed, **options):
    # Left alone, a random model would close a string once in thousands of tokens.
    closers = {smollm().token_id(token): 2.0 for token in "}],"} | {EOS: 3.0}
    bias = closers | {smollm().token_id('"'): 9.0}
    return SamplingParams(temperature=1, seed=seed, max_tokens=96, logit_bias=bias, **options)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One mixed batch in a pool too small for it, and some of it again with room to spare."""
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "eos_token_id": EOS}
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, tokenizer=smollm_folder(), vocab_size=VOCAB_SIZE + 64, **sizes)
    options = {name: {"json_schema": schema, "n": SAMPLES} for name, schema in SCHEMAS.items()}
    options |= {pattern: grammar | {"n": SAMPLES} for grammar, pattern in OTHERS}
    free = {f"free {i}": {"ignore_eos": True} for i in range(3)}
    names = sorted(options | free, key=lambda name: name[::-1])  # spreads the free ones about
    each = {name: params(seed, **(options | free)[name]) for seed, name in enumerate(names)}

    def run(names, blocks):
        pool = {"block_size": 4, "num_gpu_blocks_override": blocks}
        with LLM(folder, device="cpu", max_num_seqs=32, **pool) as llm:
            results = llm.generate(names, [each[name] for name in names], use_tqdm=False)
        return {result.prompt: result.outputs for result in results}

    tight = run(names, 64)
    preempted = [n for n in options if any(output.receipt.preemptions for output in tight[n])]
    return tight, run(preempted[:6], 1024), run(list(free), 1024)


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_output_that_ends_normally_validates(runs, name):
    formats = Draft202012Validator.FORMAT_CHECKER
    validator = Draft202012Validator(SCHEMAS[name], format_checker=formats)
    assert {output.finish_reason for output in runs[0][name]} in ({"stop"}, {"stop", "length"})
    for output in runs[0][name]:
        if output.finish_reason == "stop":
            validator.validate(json.loads(output.text))


def test_most_outputs_do_end_and_they_vary(runs):
    outputs = [output for name in SCHEMAS for output in runs[0][name]]
    ended = [output.text for output in outputs if output.finish_reason == "stop"]
    assert len(SCHEMAS) >= 30
    assert len(ended) >= 0.9 * len(outputs)
    assert len(set(ended)) >= 0.7 * len(ended)


@pytest.mark.parametrize("pattern", [pattern for _, pattern in OTHERS])
def test_regex_choice_and_lark_outputs_match(runs, pattern):
    for output in runs[0][pattern]:
        assert output.finish_reason == "stop"
        assert re.fullmatch(pattern, output.text)


def test_preemption_does_not_change_a_constrained_output(runs):
    tight, roomy, _ = runs
    assert len(roomy) == 6
    for name, outputs in roomy.items():
        assert not any(output.receipt.preemptions for output in outputs)
        assert [output.token_ids for output in outputs] == [o.token_ids for o in tight[name]]


def test_free_requests_are_untouched_by_the_grammars_beside_them(runs):
    tight, _, alone = runs
    for name, [output] in alone.items():
        assert len(output.token_ids) == 96
        assert output.token_ids == tight[name][0].token_ids
