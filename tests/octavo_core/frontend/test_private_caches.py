"""No work that one key or salt has caused is saved for another."""

from unittest.mock import Mock

import pytest

from octavo_core.api.call import GenerateInput
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.frontend.input_processor import prepare
from octavo_core.structured import grammar, sandbox
from octavo_core.text.tokenizer import Tokenizer
from tests.support.fake_engine import fake_spec, smollm_bundle

OWNERS = [{"tenant": "a"}, {"tenant": "b"}, {"tenant": "a", "cache_salt": "s"}]


@pytest.fixture
def tokenizer():
    return Tokenizer(smollm_bundle())


def prepared(tokenizer, owner, **params):
    given = GenerateInput(prompt="Hello", params=SamplingParams(**params), **owner)
    return prepare(given, fake_spec().model, tokenizer)


def test_each_owner_has_a_grammar_and_its_stops_built_once(tokenizer, monkeypatch):
    monkeypatch.setattr(sandbox, "_run_child", tried := Mock(return_value=None))
    monkeypatch.setattr(grammar, "new_matcher", built := Mock(wraps=grammar.new_matcher))
    params = {"choice": ["a secret", "another"], "stop": ["the end"]}
    stops = [prepared(tokenizer, owner, **params).stops for owner in 2 * OWNERS]
    assert tried.call_count == built.call_count == len(set(map(id, stops))) == len(OWNERS)


@pytest.mark.parametrize("owner", [{"tenant": "a"}, {"cache_salt": "s"}])
def test_the_tokenizers_cache_of_words_goes_before_it_sees_a_private_one(tokenizer, owner):
    open_ids = prepared(tokenizer, {}).prompt.tolist()
    assert tokenizer._caches_words
    assert prepared(tokenizer, owner).prompt.tolist() == open_ids
    assert not tokenizer._caches_words
