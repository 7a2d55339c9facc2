"""From the sources of a prompt's images to their files and expansions."""

from collections.abc import Sequence
from functools import partial

from octavo_core.api import checks, limits
from octavo_core.frontend.image_fetch import ImageFetcher
from octavo_core.frontend.image_sources import ImageSource
from octavo_core.frontend.image_tokens import PromptImage
from octavo_core.protocol.hashing import image_digest
from octavo_core.protocol.images import ImageFile
from octavo_core.protocol.replica import ModelSpec
from octavo_core.runtime.in_order import map_in_order
from octavo_core.settings.router import RouterSettings
from router.admission.exchange import Exchange
from router.images.expander import Expander, Question
from router.metrics import RouterMetrics
from router.routing.fleet import Fleet
from router.routing.policy import RouteInput
from router.threads import Threads
from router.timing import Stages

AT_ONCE = 4  # of one prompt's images, so that another prompt's get their turn


class ImageResolver:
    def __init__(
        self, fleet: Fleet, threads: Threads, metrics: RouterMetrics, settings: RouterSettings
    ) -> None:
        self._threads = threads
        self._metrics = metrics
        self._fetcher = ImageFetcher(settings.allowed_media_domains)
        self._expander = Expander(fleet, metrics, settings.replica_timeout)

    async def resolve(
        self,
        sources: Sequence[ImageSource],
        model: ModelSpec,
        exchange: Exchange,
        stages: Stages,
        salt: str = "",
    ) -> list[PromptImage]:
        """One for each source, in order."""
        if not sources:
            return []
        salt, tenant = checks.text("cache_salt", salt, limits.MAX_LABEL_CHARS), exchange.key.tenant
        if any(each.url for each in sources):
            stages.enter("fetch")
            count = partial(self._count_fetched, model, exchange)
            sources = await self._fetcher.fetch(sources, tenant, count)
        stages.enter("images")
        size = sum(len(each.data) for each in sources)
        files = await self._threads.run(_files, sources, salt, tenant, size=size, tenant=tenant)
        adapter = exchange.bound_adapter.spec.digest if exchange.bound_adapter else ""
        # The request will hash by its first image too, so its replica will have the pixels.
        first = files[0].digest
        route_input = RouteInput(
            prefill_tokens=0, context_tokens=0, prefix_keys=(), image=first, adapter=adapter
        )
        question = partial(Question, model=model, route_input=route_input, tenant=tenant)
        pairs = zip(sources, files, strict=True)
        questions = [question(name=source.field, file=file) for source, file in pairs]
        expansions = await map_in_order(self._expander.expand, questions, AT_ONCE)
        return list(map(PromptImage, files, expansions))

    def _count_fetched(self, model: ModelSpec, exchange: Exchange, size: int) -> None:
        self._metrics.fetched_bytes.labels(model.name).inc(size)
        if exchange.body:
            exchange.body.grow(size)


def _files(sources: Sequence[ImageSource], salt: str, tenant: str) -> list[ImageFile]:
    return [
        ImageFile(digest=image_digest(each.data, salt=salt, tenant=tenant), data=each.data)
        for each in sources
    ]
