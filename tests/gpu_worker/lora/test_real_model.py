"""SmolLM2-135M with adapters that peft has taught one sentence each."""

from contextlib import closing

import pytest
from transformers import AutoTokenizer

from octavo_core.protocol.request import Sampling
from tests.support.adapters import peft_tokens, train_adapter
from tests.support.driving import load
from tests.support.fake_engine import MODEL
from tests.support.serving_adapters import generate

pytestmark = pytest.mark.slow
PROMPT, TOKENS = "The secret word is", 5
LESSONS = {
    " walrus, and it lives under the bridge.": {"r": 16, "lora_alpha": 32},
    " never written down by anyone in the village.": {
        "target_modules": ["q_proj", "v_proj", "down_proj", "lm_head"],
        "r": 8,
        "use_rslora": True,
    },
}


def test_trained_adapters_give_pefts_tokens_together_and_over_8_bit_weights(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt, folders, taught = tokenizer.encode(PROMPT), [None], []
    for seed, (ending, settings) in enumerate(LESSONS.items()):
        text = tokenizer.encode(PROMPT + ending)
        options = {"seed": seed, "steps": 8, "texts": [text], "rate": 2e-3}
        folders.append(train_adapter(MODEL, tmp_path / str(seed), **options, **settings))
        taught.append(text[len(prompt) :][:TOKENS])
    expected = [peft_tokens(MODEL, folder, [prompt], TOKENS)[0] for folder in folders]
    assert expected[1:] == taught and expected[0] not in taught

    for quantization in (None, "int8"):
        settings = {"enable_lora": True, "quantization": quantization, "kernel_check": "strict"}
        with closing(load(MODEL, **settings)) as runner:
            for slots in (4, 1):
                answers, _ = generate(
                    runner, folders * 2, [prompt] * 6, Sampling(max_tokens=TOKENS), max_loras=slots
                )
                tokens = [answer.token_ids for answer in answers]
                assert tokens[1:3] == tokens[4:] == taught
                assert quantization or tokens[0] == expected[0]
