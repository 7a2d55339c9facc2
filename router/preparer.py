"""Turns an admitted input into requests: on the event loop if that is quick, or in a thread."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from octavo_core.api.call import GenerateInput, Prompt
from octavo_core.api.pooling import PoolingInput
from octavo_core.frontend.image_sources import ImageSource, image_sources
from octavo_core.frontend.image_tokens import PromptImage
from octavo_core.frontend.input_processor import Prepared, needs_grammar, prepare
from octavo_core.frontend.pooling import prepare_pooling
from octavo_core.protocol.adapters import AdapterSpec
from octavo_core.protocol.replica import ModelSpec
from octavo_core.settings.parsers import Parsers
from octavo_core.settings.router import RouterSettings
from octavo_core.text.tokenizer import Tokenizer
from router.admission.exchange import Exchange
from router.images.resolver import ImageResolver
from router.metrics import RouterMetrics
from router.routing.fleet import Fleet
from router.threads import Threads, is_short, pooling_size, prompt_size
from router.timing import Stages

Input = TypeVar("Input", GenerateInput, PoolingInput)


class Preparer:
    def __init__(
        self, fleet: Fleet, threads: Threads, metrics: RouterMetrics, settings: RouterSettings
    ) -> None:
        self._threads = threads
        self._images = ImageResolver(fleet, threads, metrics, settings)
        self._parsers = Parsers(settings.tool_call_parser, settings.reasoning_parser)

    async def prepare(
        self,
        given: GenerateInput | PoolingInput,
        model_spec: ModelSpec,
        tokenizer: Tokenizer | None,
        adapter: AdapterSpec | None,
        exchange: Exchange,
        stages: Stages,
    ) -> Prepared:
        """A prompt with images goes to a thread twice: to list them, and once they are expanded."""
        if isinstance(given, PoolingInput):
            inputs = _with_key(given, exchange)

            def work() -> Prepared:
                stages.enter("tokenize")
                return prepare_pooling(inputs, model_spec, tokenizer, adapter)

            stages.enter("thread")
            return await self._threads.run(work, size=pooling_size(inputs), tenant=inputs.tenant)

        given = _with_key(given, exchange)
        images: list[PromptImage] = []
        while True:
            arguments = stages, given, model_spec, tokenizer, self._parsers, adapter, images
            if is_short(given):
                made = _prepare_in_stage(*arguments)
            else:
                stages.enter("thread")
                threads = self._threads.for_input(given)
                job = threads.submit(given.tenant, _prepare_in_stage, *arguments)
                made = await asyncio.wrap_future(job)
            if isinstance(made, Prepared):
                return made
            salt = given.cache_salt
            images = await self._images.resolve(made, model_spec, exchange, stages, salt)

    async def images_of(
        self, prompt: Prompt, model_spec: ModelSpec, exchange: Exchange
    ) -> list[PromptImage]:
        """What `tokenize` needs of a prompt's images."""
        size, tenant = prompt_size(prompt), exchange.key.tenant
        listed = await self._threads.run(
            image_sources, prompt, model_spec, size=size, tenant=tenant
        )
        return await self._images.resolve(listed, model_spec, exchange, exchange.stages)


def _prepare_in_stage(
    stages: Stages,
    given: GenerateInput,
    model_spec: ModelSpec,
    tokenizer: Tokenizer | None,
    parsers: Parsers,
    adapter: AdapterSpec | None,
    images: Sequence[PromptImage],
) -> Prepared | list[ImageSource]:
    """The sources of its images instead, if it has any and is not given them yet."""
    stages.enter("grammar" if needs_grammar(given) else "tokenize")
    if not images and (sources := image_sources(given.prompt, model_spec)):
        return sources
    return prepare(given, model_spec, tokenizer, parsers, adapter, images)


def _with_key(given: Input, exchange: Exchange) -> Input:
    """The input in its key's name, at a priority that the key may use."""
    key, request_id = exchange.key, given.request_id or exchange.request_id
    priority = key.priority_for(given.priority)
    return replace(
        given, tenant=key.tenant, weight=key.weight, priority=priority, request_id=request_id
    )
