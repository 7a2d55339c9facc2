"""The images of `LLM`'s prompts: fetched if they are remote, and expanded by its own engine."""

from collections.abc import Sequence

from gpu_worker.engine import ImageStore
from octavo_core.api import checks, limits
from octavo_core.api.call import GenerateInput
from octavo_core.errors import InvalidRequest, Unavailable
from octavo_core.frontend.image_sources import ImageSource, image_sources
from octavo_core.frontend.image_tokens import PromptImage
from octavo_core.protocol.hashing import image_digest
from octavo_core.protocol.images import ImageFile
from octavo_core.protocol.replica import ModelSpec


class BatchImages:
    """For one call. Its prompts share an image: it is fetched, decoded and held once."""

    def __init__(
        self, model_spec: ModelSpec, store: ImageStore | None, domains: Sequence[str]
    ) -> None:
        self._model_spec = model_spec
        self._store = store
        self._domains = domains
        self._fetched: dict[str, bytes] = {}  # by URL
        self._expanded: dict[bytes, PromptImage] = {}  # by digest

    def of(self, given: GenerateInput) -> list[PromptImage]:
        sources = image_sources(given.prompt, self._model_spec)
        if new := [each for each in sources if each.url and each.url not in self._fetched]:
            self._fetch(new)
        return [self._expand(source, given) for source in sources]

    def _fetch(self, sources: Sequence[ImageSource]) -> None:
        from octavo_core.frontend.image_fetch import fetch_blocking  # only this needs HTTP

        for source, fetched in zip(sources, fetch_blocking(sources, self._domains), strict=True):
            self._fetched[source.url] = fetched.data

    def _expand(self, source: ImageSource, given: GenerateInput) -> PromptImage:
        data = source.data or self._fetched[source.url]
        salt = checks.text("cache_salt", given.cache_salt, limits.MAX_LABEL_CHARS)
        digest = image_digest(data, salt=salt, tenant=given.tenant)
        if digest not in self._expanded:
            if self._store is None:
                raise Unavailable("This LLM is closed; make a new one.")
            reply = self._store.prepare(file := ImageFile(digest=digest, data=data))
            if reply.unavailable:
                raise Unavailable(f"{source.field} {reply.error}")
            if reply.expansion is None:
                raise InvalidRequest(source.field, reply.error)
            self._expanded[digest] = PromptImage(file, reply.expansion)
        return self._expanded[digest]
