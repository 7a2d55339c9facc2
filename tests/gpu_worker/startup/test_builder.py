import json
import shutil
import weakref

import pytest

from gpu_worker.startup import kv_sizing
from octavo_core.errors import StartupError
from tests.support.checkpoints import write_checkpoint
from tests.support.driving import load


def test_no_draft_model_is_loaded_for_zero_drafts(tiny_folder):
    runner = load(tiny_folder, spec_model="/no/such/folder", spec_tokens=0)
    assert (runner.spec.spec_tokens, runner.speculator.drafter) == (0, None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 257}, "--max-model-len 257 is more than the 256"),
        ({"max_model_len": 42, "num_gpu_blocks_override": 10}, "42 does not fit.*41.*override"),
        ({"num_gpu_blocks_override": None}, "No memory is left.*--num-gpu-blocks-override"),
        ({"num_gpu_blocks_override": 2**40}, "does not fit.*lower --num-gpu-blocks-override"),
        ({"block_size": 12}, "--block-size must be a power of two"),
        ({"device": "tpu"}, "--device must be"),
        ({"device": "cuda:99"}, "GPU 99.*--device"),
        ({"spec_method": "draft_model"}, "needs --spec-model"),
        ({"spec_method": "ngram", "spec_model": "x"}, "leave out --spec-model"),
    ],
)
def test_what_cannot_start_gets_one_sentence(tiny_folder, monkeypatch, settings, message):
    monkeypatch.setattr(kv_sizing, "available_memory", lambda: 0)
    with pytest.raises(StartupError, match=message) as raised:
        load(tiny_folder, **settings)
    assert ". " not in str(raised.value)


def test_the_identity_covers_what_changes_tokens_and_nothing_else(tiny_folder, tmp_path):
    def identity(folder=tiny_folder, **settings):
        return load(folder, **settings).spec.model.identity

    moved = shutil.copytree(tiny_folder, tmp_path / "moved")
    assert identity() == identity(
        moved, served_model_name="x", max_model_len=9, spec_method="ngram"
    )
    (moved / "generation_config.json").write_text(json.dumps({"eos_token_id": 5}))
    others = [
        identity(moved),
        identity(write_checkpoint(tmp_path / "weights", seed=1)),
        identity(write_checkpoint(tmp_path / "rope", rope_theta=500.0)),
        identity(dtype="bfloat16"),
        identity(block_size=8),
    ]
    assert len({identity(), *others}) == 6


def test_the_model_spec_takes_in_the_tokenizer_and_its_template(worded_folder):
    spec = load(worded_folder).spec.model
    retemplated = load(worded_folder, chat_template="{{ messages[0].content }}").spec.model
    assert spec.eos_ids == (2,)  # the config names none
    assert spec.identity != retemplated.identity
    assert spec.tokenizer_digest != retemplated.tokenizer_digest


def test_closing_twice_is_harmless_and_lets_go_of_the_pool(tiny_folder):
    runner = load(tiny_folder)
    pool = weakref.ref(runner.model_forward.pool.caches[0].keys)
    runner.close()
    runner.close()
    assert pool() is None
