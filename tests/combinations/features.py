"""The features that are combined, by their names in the docs, and the seeded draw of them."""

from enum import StrEnum
from itertools import combinations
from random import Random

from tests.combinations.models import MODELS


class F(StrEnum):
    FULL = "full attention"
    WINDOW = "sliding windows"
    LATENT = "latent attention"
    RECURRENT = "recurrent state"
    SHARED_KV = "shared KV"
    BACKEND = "transformers backend"
    ROUNDED = "rounding at load"
    PACKED = "quantised checkpoints"
    GGUF = "GGUF"
    FP8_KV = "FP8 KV"
    ADAPTERS = "adapters"
    IMAGES = "images"
    GRAMMARS = "grammars"
    NGRAM = "n-grams"
    DRAFT_MODEL = "draft model"
    MTP = "multi-token head"
    EAGLE3 = "EAGLE-3 head"
    HOST = "host tier"
    DISK = "disk tier"
    PULLS = "pulls"
    SPLIT = "prefill split"
    MOVES = "warm moves"
    TENSOR = "tensor parallelism"
    PIPELINE = "pipeline parallelism"
    EXPERT = "expert parallelism"
    ATTENTION_RANKS = "attention ranks"
    MULTI_STEP = "multi-step plans"
    KEYS = "several keys"


KINDS = {F.FULL, F.WINDOW, F.LATENT, F.RECURRENT, F.SHARED_KV, F.BACKEND}
WEIGHTS = {F.ROUNDED, F.PACKED, F.GGUF}
DRAFTERS = {F.NGRAM, F.DRAFT_MODEL, F.MTP, F.EAGLE3}
LAYOUTS = {F.TENSOR, F.PIPELINE, F.EXPERT, F.ATTENTION_RANKS}
ROUNDING = {*WEIGHTS, F.FP8_KV}
ALTERNATIVES = KINDS, WEIGHTS, DRAFTERS  # a replica has at most one of each


def pairs(one, others):
    return {frozenset({one, other}) for other in others}


REFUSED = pairs(F.BACKEND, {*WEIGHTS, F.ADAPTERS, F.MTP, F.EAGLE3, *LAYOUTS})
REFUSED |= pairs(F.MTP, {F.WINDOW, F.SHARED_KV, F.GGUF}) | pairs(F.GGUF, {F.LATENT})
TEXT_ONLY = pairs(F.IMAGES, {F.LATENT, F.BACKEND, F.GGUF})
ONE_STEP = pairs(F.MULTI_STEP, {*DRAFTERS, F.PIPELINE, F.GRAMMARS})
ALL_PAIRS = {
    pair
    for pair in map(frozenset, combinations(F, 2))
    if not any(pair <= group for group in ALTERNATIVES)
}
WORKING_PAIRS = ALL_PAIRS - REFUSED - TEXT_ONLY - ONE_STEP

_NEEDS = {F.IMAGES: "images", F.MTP: "mtp", F.GGUF: "gguf", F.EXPERT: "experts"}
_NEEDS[F.ATTENTION_RANKS] = "experts"
MAX_RANKS = 4


def pairs_in(features):
    return set(map(frozenset, combinations(features, 2)))


def layout_of(features):
    return {
        "tensor_parallel_size": 2 if features & {F.TENSOR, F.EXPERT} else 1,
        "pipeline_parallel_size": 2 if F.PIPELINE in features else 1,
        "data_parallel_attention_size": 2 if F.ATTENTION_RANKS in features else 1,
    }


def ranks_of(features):
    return 2 ** list(layout_of(features).values()).count(2)


def models_for(features):
    """Where no kind is drawn, any native one will do."""
    kinds = features & KINDS or KINDS - {F.BACKEND}
    needs = {_NEEDS[each] for each in features & _NEEDS.keys()}
    return [name for name, each in MODELS.items() if each.kind in kinds and needs <= each.has]


def all_work(features):
    """Whether a model has them all, and none of them switches another off."""
    fits = ranks_of(features) <= MAX_RANKS and models_for(features)
    return bool(fits) and pairs_in(features) <= WORKING_PAIRS


def covering_triples(seed):
    """Every working pair is in one. Each is the triple with most new pairs around a random pair."""
    rng, left = Random(seed), set(WORKING_PAIRS)
    while left:
        pair = frozenset(rng.choice(sorted(map(sorted, left))))
        around = [pair | {third} for third in rng.sample(list(F), len(F)) if third not in pair]
        triple = max(filter(all_work, around), key=lambda each: len(pairs_in(each) & left))
        left -= pairs_in(triple)
        yield triple


def as_many_as_work(seed, among=F):
    """Features in a random order, each taken if it works with all those before it."""
    taken = frozenset()
    for each in Random(seed).sample(sorted(among), len(among)):
        taken |= {each} if all_work(taken | {each}) else set()
    return taken
