"""The edge for a pooling model: a `PoolingInput` becomes requests, and their vectors a result.

Each text or pair is one request. Both halves are blocking and thread-safe.
"""

from collections.abc import Sequence

import numpy as np

from octavo_core.api import checks, limits
from octavo_core.api.call import Usage
from octavo_core.api.pooling import PoolingInput, PoolingResult, check_task
from octavo_core.api.private_cache import Owner, owned_by
from octavo_core.errors import InvalidRequest, RequestFailed
from octavo_core.frontend.input_processor import Prepared
from octavo_core.frontend.output_processor import OutputProcessor
from octavo_core.frontend.pooling_tokens import Item, PoolingTokenizer, Tokens
from octavo_core.protocol.adapters import AdapterSpec
from octavo_core.protocol.hashing import cache_root, hash_blocks
from octavo_core.protocol.pooling import PoolingSpec, Task
from octavo_core.protocol.replica import ModelSpec
from octavo_core.protocol.request import Floats, Request, Sampling
from octavo_core.text.tokenizer import Tokenizer

_NO_SAMPLING = Sampling(max_tokens=1)
_MIN_NORM = 1e-12  # as in torch


def prepare_pooling(
    given: PoolingInput,
    model_spec: ModelSpec,
    tokenizer: Tokenizer | None,
    adapter: AdapterSpec | None = None,
    *,
    limited: bool = True,
) -> Prepared:
    """Validate a call and tokenise its inputs, or raise `InvalidRequest` naming the field.

    Unless it is `limited`, it may have any number of inputs.
    """
    check_task(model_spec, given.tasks)
    assert model_spec.pooling
    checks.text("cache_salt", given.cache_salt, limits.MAX_LABEL_CHARS)
    checks.text("request_id", given.request_id, limits.MAX_LABEL_CHARS)
    checks.integer("priority", given.priority, -limits.INT32_MAX - 1)
    if given.use_activation is not None:
        checks.boolean("use_activation", given.use_activation)
    _check_dimensions(given.dimensions, model_spec.pooling)
    most = limits.MAX_POOLING_INPUTS if limited else limits.INT32_MAX
    items = _items(given, model_spec.pooling, most)
    with owned_by(Owner(given.tenant, given.cache_salt)):
        inputs = PoolingTokenizer(given, model_spec, tokenizer, limited).encode(items)
    return Prepared(
        requests=_requests(given, model_spec, inputs, adapter),
        model_spec=model_spec,
        adapter=adapter,
    )


def finish_pooling(
    given: PoolingInput, prepared: Prepared, choices: Sequence[OutputProcessor]
) -> PoolingResult:
    """Every choice must have its vector."""
    pooling = prepared.model_spec.pooling
    assert pooling
    vectors = np.array([each.pooled for each in choices], np.float32)[:, : given.dimensions]
    if not np.isfinite(vectors).all():
        raise RequestFailed("The model gave a value that is not a number; try --dtype float32.")
    own = pooling.sigmoid if pooling.task is Task.SCORE else pooling.normalize
    activates = own if given.use_activation is None else given.use_activation
    if pooling.task is Task.SCORE:
        values = np.exp(-np.logaddexp(0, -vectors[:, 0])) if activates else vectors[:, 0]
    elif given.queries is None:
        values = _normalized(vectors) if activates else vectors
    else:
        queries, documents = np.split(_normalized(vectors), [len(given.queries)])
        values = (queries * documents).sum(1)
    lengths = prepared.prompt_lengths
    cached = sum(each.log.hit(length).cached for each, length in zip(choices, lengths, strict=True))
    usage = Usage(sum(lengths), 0, cached)
    return PoolingResult(
        values=values, usage=usage, model=prepared.model_name, identity=prepared.identity
    )


def _normalized(vectors: Floats) -> Floats:
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    normalized: Floats = vectors / np.maximum(norms, _MIN_NORM)
    return normalized


def _check_dimensions(dimensions: object, pooling: PoolingSpec) -> None:
    if dimensions is None:
        return
    asked = checks.integer("dimensions", dimensions, 1, pooling.dimensions)
    trained = sorted({*pooling.matryoshka_dimensions, pooling.dimensions})
    if pooling.matryoshka_dimensions and asked not in trained:
        reason = f"must be one that this model was trained for: {', '.join(map(str, trained))}"
        raise InvalidRequest("dimensions", reason)


def _items(given: PoolingInput, pooling: PoolingSpec, most: int) -> list[Item]:
    """To score by cosine, the queries are embedded too, and come first."""
    prompt = pooling.prompt
    if given.instruction is not None:
        prompt = checks.text("instruction", given.instruction, limits.MAX_PROMPT_CHARS)
    if given.queries is None:
        texts = _named("input", given.texts, most)
        return [Item(field, text, prompt=prompt) for field, text in texts]
    documents = _named("documents", given.texts, most)
    queries = [
        (field, checks.text(field, query, limits.MAX_PROMPT_CHARS))
        for field, query in _named("queries", given.queries, most)
    ]
    if len(queries) not in (1, len(documents)):
        reason = f"has {len(queries)} items; give one, or one for each of the {len(documents)}"
        raise InvalidRequest("queries", f"{reason} documents")
    if pooling.task is Task.EMBED:
        items = [Item(field, query, prompt=prompt) for field, query in queries]
        return items + [Item(field, text, prompt=pooling.prompt) for field, text in documents]
    pairs = zip(documents, queries * (len(documents) // len(queries)), strict=True)
    return [Item(field, text, query, prompt) for (field, text), (_, query) in pairs]


def _named(field: str, given: object, most: int) -> list[tuple[str, object]]:
    if not (values := checks.sequence(field, given, most)):
        raise InvalidRequest(field, "must not be empty")
    return [(f"{field}[{index}]", value) for index, value in enumerate(values)]


def _requests(
    given: PoolingInput, model_spec: ModelSpec, inputs: list[Tokens], adapter: AdapterSpec | None
) -> tuple[Request, ...]:
    digest = adapter.digest if adapter else ""
    root = cache_root(
        model_spec.identity, salt=given.cache_salt, tenant=given.tenant, adapter=digest
    )
    keeps_kv = not (model_spec.pooling and model_spec.pooling.whole_prompts)
    return tuple(
        Request(
            id=index,
            prompt=ids,
            second_segment=second_segment,
            sampling=_NO_SAMPLING,
            cache_root=root,
            prompt_hashes=hash_blocks(root, ids, model_spec.block_size) if keeps_kv else (),
            priority=int(given.priority),
            tenant=given.tenant,
            weight=given.weight,
            label=given.request_id,
            adapter=digest,
        )
        for index, (ids, second_segment) in enumerate(inputs)
    )
