"""A question about a prompt's tokens, such as how many there are, from any API."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

from octavo_core.api.call import Prompt
from octavo_core.api.checks import aliased
from octavo_core.frontend.image_sources import has_images
from octavo_core.frontend.image_tokens import PromptImage
from octavo_core.frontend.input_processor import tokenize
from octavo_core.protocol.request import Ints
from router.admission.exchange import Exchange
from router.dispatch import Dispatcher, ResolvedModel

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class TokenQuery(Generic[T]):
    prompt: Prompt
    reply: Callable[[Ints], T]
    add_special_tokens: bool = True
    aliases: Mapping[str, str] = field(default_factory=dict)


async def answer_query(
    dispatcher: Dispatcher,
    exchange: Exchange,
    model: ResolvedModel,
    make_query: Callable[[], TokenQuery[T]],
    size: int,
    tool_call_parser: str,
) -> T:
    """All the work is done in a thread: in one visit, unless images must first be expanded."""
    offload = partial(dispatcher.offload, size=size, tenant=exchange.key.tenant)

    def finish(query: TokenQuery[T], images: Sequence[PromptImage]) -> T:
        prompt, special = query.prompt, query.add_special_tokens
        with aliased(query.aliases):
            ids = tokenize(
                prompt, *model, tool_call_parser, add_special_tokens=special, images=images
            )
        return query.reply(ids)

    def begin() -> T | TokenQuery[T]:
        query = make_query()
        return query if has_images(query.prompt) else finish(query, ())

    begun = await offload(begin)
    if not isinstance(begun, TokenQuery):
        return begun
    with aliased(begun.aliases):
        images = await dispatcher.preparer.images_of(begun.prompt, model.model_spec, exchange)
    return await offload(finish, begun, images)
