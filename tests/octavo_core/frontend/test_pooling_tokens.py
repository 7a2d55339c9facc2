"""The ids of pooling calls, against the `tokenizers` library's own truncation and lower case."""

from copy import copy
from dataclasses import replace
from functools import cache
from itertools import product

import pytest
import tokenizers

from gpu_worker.checkpoint.hub import fetch_tokenizer
from octavo_core.api import checks, limits
from octavo_core.api.pooling import PoolingInput
from octavo_core.errors import InvalidRequest
from octavo_core.frontend import pooling_tokens
from octavo_core.frontend.grpc_pooling import encode_embed
from octavo_core.frontend.pooling import prepare_pooling
from octavo_core.protocol.pooling import Task
from octavo_core.text.template import ChatTemplate
from octavo_core.text.tokenizer import Tokenizer, bundle_tokenizer
from tests.support.fake_engine import MODEL, fake_spec
from tests.support.fake_pooling import pooling_spec

BERT = "cross-encoder/ms-marco-MiniLM-L6-v2"


@cache
def tokenizer_of(model):
    return Tokenizer(bundle_tokenizer(fetch_tokenizer(model)))


def library(model):
    return tokenizers.Tokenizer.from_str(tokenizer_of(model).definition())


def requests(given, model=BERT, **pooling):
    spec = pooling_spec(fake_spec(), given.tasks[0], **pooling).model
    return prepare_pooling(given, spec, tokenizer_of(model)).requests


def words(count, first):
    return " ".join(map(str, range(first, first + count)))


@pytest.mark.parametrize(("keep", "side"), list(product((5, 10, 11), ("left", "right"))))
def test_pairs_are_cut_as_the_library_cuts_them(keep, side, monkeypatch):
    monkeypatch.setattr(pooling_tokens, "BATCH_BYTES", 500)
    pairs = [(words(a, 10), words(b, 50)) for a, b in product(range(12), repeat=2)]
    queries, texts = zip(*pairs, strict=True)
    given = PoolingInput(texts=texts, queries=queries, truncate_prompt_tokens=keep)
    found = requests(replace(given, truncation_side=side))
    (reference := library(BERT)).enable_truncation(keep, direction=side)
    wanted = [(each.ids, each.type_ids.index(1)) for each in reference.encode_batch(pairs)]
    assert [(each.prompt.tolist(), each.second_segment) for each in found] == wanted


def test_lower_case_is_the_librarys_and_nothing_is_stripped():
    texts = ["  ΟΔΟΣ İß Straße\n", "A<|im_end|>B"]
    (reference := library(MODEL)).normalizer = tokenizers.normalizers.Lowercase()
    found = requests(PoolingInput(texts=texts), MODEL, lowercase=True)
    assert [each.prompt.tolist() for each in found] == [
        e.ids for e in reference.encode_batch(texts)
    ]


def test_a_template_that_drops_the_query_is_refused():
    tokenizer = copy(tokenizer_of(BERT))
    tokenizer.template = ChatTemplate({"default": "{{ messages[-1].content }}"}, {})
    spec = pooling_spec(fake_spec(), Task.SCORE, pair_template=True).model
    with pytest.raises(InvalidRequest, match="leaves out a message"):
        prepare_pooling(PoolingInput(texts=["a"], queries=["b"]), spec, tokenizer)


@pytest.mark.parametrize(
    "given",
    [
        PoolingInput(texts=["a"] * 20, queries=["é" * 50]),
        PoolingInput(texts=["a"] * 20, instruction="é" * 50),
        PoolingInput(texts=[[1] * 101] * 20, truncate_prompt_tokens=1),
    ],
    ids=["query", "instruction", "ids"],
)
def test_a_call_that_is_too_large_in_all_is_refused_before_it_is_tokenised(given, monkeypatch):
    monkeypatch.setattr(limits, "MAX_POOLING_CHARS", 1000)
    monkeypatch.setattr(pooling_tokens, "BATCH_BYTES", 100)
    monkeypatch.delattr(Tokenizer, "encode_batch")
    monkeypatch.delattr(checks, "token_ids")
    with pytest.raises(InvalidRequest, match=r"\[9\]: .* limit of 1000 bytes"):
        requests(given)


@pytest.mark.parametrize("read", [requests, encode_embed])
@pytest.mark.parametrize("missing", [None, float("nan"), b"a"])
def test_what_is_no_text_is_not_called_a_bad_list(read, missing):
    with pytest.raises(InvalidRequest, match=r"input\[1\]: must be a string or a list of token"):
        read(PoolingInput(texts=["a", missing]))


def test_a_model_that_lists_its_dimensions_is_cut_to_no_other():
    given = PoolingInput(texts=["a"], dimensions=4)
    assert requests(given, matryoshka_dimensions=(2, 4))
    with pytest.raises(InvalidRequest, match=r"dimensions: .* trained for: 2, 8"):
        requests(given, matryoshka_dimensions=(2,))


def test_a_pair_that_makes_no_token_is_refused_by_its_index():
    given = PoolingInput(texts=["a", ""], queries=[""])
    with pytest.raises(InvalidRequest, match=r"documents\[1\].*at least one token"):
        requests(given, MODEL)
