"""Features in combination give the answers of a plain run, as docs/models.md says."""

import re

import pytest

from gpu_worker.checkpoint.config import DecoderConfig, DeltaNetConfig, LatentAttentionConfig
from octavo import LLM
from octavo_core.errors import InvalidRequest, StartupError
from tests.combinations import features as drawn
from tests.combinations.case import Case
from tests.combinations.comparison import assert_plain_run_is_right, comparison_for
from tests.combinations.fakes import faked
from tests.combinations.features import F
from tests.combinations.fleet import Fleet, Services
from tests.combinations.journey import Journey
from tests.combinations.models import MODELS, Files
from tests.support.opening import opened
from tests.support.programs import ROOT
from tests.support.services import Cluster

SEED = 21
TRIPLES = list(drawn.covering_triples(SEED))
# Ranks and the quantisers' tools take seconds to start.
_QUICK = set(F) - drawn.LAYOUTS - {F.PACKED, F.GGUF, F.BACKEND}
SAMPLE = [drawn.as_many_as_work(SEED, _QUICK - {F.IMAGES})]  # and so compared bit for bit
FULLEST = [drawn.as_many_as_work(SEED + offset) for offset in range(6)]
FULLEST.append(drawn.as_many_as_work(SEED + 1, _QUICK - drawn.ROUNDING))
SLOW = [*TRIPLES, *FULLEST, *sorted(drawn.ONE_STEP, key=sorted)]
# What a refusal must say of each feature.
NAMED = dict.fromkeys(drawn.LAYOUTS, "does not split across ranks")
NAMED |= dict.fromkeys([F.ROUNDED, F.PACKED], "only float weights")
NAMED |= {F.ADAPTERS: "--enable-lora", F.MTP: "head", F.EAGLE3: "head", F.GGUF: "GGUF"}


def each_of(draws, *marks):
    ordered = sorted(draws, key=sorted) if isinstance(draws, set) else draws
    names = ("-".join(each.name.lower() for each in F if each in draw) for draw in ordered)
    return [pytest.param(*each, id=n, marks=marks) for *each, n in zip(ordered, names, strict=True)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def services():
    with Cluster() as cluster, faked():
        yield Services(cluster)


def kinds_of(case):
    config = opened(case.path, **case.plain().flags()).config
    if not isinstance(config, DecoderConfig):
        return {F.BACKEND}
    by_class = {DeltaNetConfig: F.RECURRENT, LatentAttentionConfig: F.LATENT}

    def of_attention(mixer):
        return F.SHARED_KV if mixer.kv_source is not None else F.WINDOW if mixer.window else F.FULL

    return {by_class.get(type(mixer)) or of_attention(mixer) for mixer in config.mixers}


@pytest.mark.parametrize("features", each_of(SAMPLE) + each_of(SLOW, pytest.mark.slow))
async def test_drawn_features_give_the_answers_of_a_plain_run(services, files, tmp_path, features):
    case = Case.draw(files, features)
    assert MODELS[case.model].kind in kinds_of(case)
    assert_plain_run_is_right(case)
    fleet = Fleet(services, case, tmp_path)
    with comparison_for(case) as comparison:
        await fleet.run(Journey(fleet, comparison).run())


@pytest.mark.slow
@pytest.mark.parametrize("pair", each_of(drawn.REFUSED))
def test_a_pair_that_cannot_work_is_refused_at_start_by_name(files, pair):
    model = (drawn.models_for(pair) or drawn.models_for(pair & drawn.KINDS))[0]
    case = Case.draw(files, pair, model)
    with pytest.raises(StartupError) as refusal:
        LLM(case.path, **case.flags(), **case.layout())
    for feature in pair & NAMED.keys():
        assert NAMED[feature] in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize("pair", each_of(drawn.TEXT_ONLY))
def test_a_model_that_cannot_take_its_images_says_why_and_serves_text(files, caplog, pair):
    [cause] = pair - {F.IMAGES}
    model, why = {
        F.LATENT: ("kimi_k25", "the vision tower of kimi_k25 is not supported"),
        F.BACKEND: ("gemma3_gelu", "its text side runs through transformers' code"),
        F.GGUF: ("qwen3_5", "a GGUF file holds no vision tower"),
    }[cause]
    case = Case.draw(files, pair, model)
    with_image, *_, text = case.calls
    with LLM(case.path, **case.flags()) as llm:
        assert f"served without images: {why}" in caplog.text
        with pytest.raises(InvalidRequest, match=f"takes no images: {why}"):
            llm.chat(with_image.messages, with_image.params)
        [result] = llm.chat(text.messages, text.params)
    assert len(result.outputs[0].token_ids) == text.params.max_tokens


def test_every_pair_that_works_is_in_a_triple():
    assert set().union(*map(drawn.pairs_in, TRIPLES)) == drawn.WORKING_PAIRS


def test_the_docs_name_every_feature_and_every_exception():
    page = (ROOT / "docs/models.md").read_text()
    section = page.partition("## What combines\n")[2].partition("\n## ")[0].lower()
    prose, _, _, *rows = re.split(r"\n(?=\|)", re.sub(r"\[(.*?)\]\(.*?\)", r"\1", section))
    assert [each for each in F if each.lower() not in " ".join(prose.split())] == []
    by_name, found = {each.lower(): each for each in F}, {}
    for row in rows:
        one, others, outcome = (cell.strip() for cell in row.split("|")[1:4])
        pairs = drawn.pairs(by_name[one], [by_name[name] for name in others.split(", ")])
        found.setdefault(outcome.partition(":")[0], set()).update(pairs)
    assert found == {
        "refused at start": drawn.REFUSED,
        "text only": drawn.TEXT_ONLY,
        "one step a plan": drawn.ONE_STEP,
    }
