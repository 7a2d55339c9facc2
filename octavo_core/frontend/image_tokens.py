"""The tokens of a prompt's images: from their placeholders to their spans.

A piece is tokenised as one token, which is then repeated. The ids are those of the whole text,
since an added token merges with nothing, and the prompt's length is known before it takes room.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from octavo_core.errors import ContextTooLong, InvalidRequest
from octavo_core.protocol.images import Expansion, ImageFile, ImageSpan
from octavo_core.protocol.request import Ints
from octavo_core.text.placeholders import Placeholders
from octavo_core.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class PromptImage:
    """What has become of one of `image_sources`."""

    file: ImageFile
    expansion: Expansion


class PlacedImage(NamedTuple):
    file: ImageFile
    span: ImageSpan
    extent: range  # of all its expansion, with the tokens that open and close it


class PromptTokens(NamedTuple):
    ids: Ints
    images: Sequence[PlacedImage] = ()

    @property
    def spans(self) -> tuple[ImageSpan, ...]:
        return tuple(image.span for image in self.images)

    @property
    def files(self) -> tuple[ImageFile, ...]:
        return tuple({image.file.digest: image.file for image in self.images}.values())

    def without(self, start: int, stop: int) -> "PromptTokens":
        """An image that would lose any of its tokens loses them all."""
        for image in self.images:
            if image.extent.start < stop and start < image.extent.stop:
                start, stop = min(start, image.extent.start), max(stop, image.extent.stop)
        before = [image for image in self.images if image.extent.stop <= start]
        after = [_moved(each, start - stop) for each in self.images if each.extent.start >= stop]
        return PromptTokens(np.concatenate([self.ids[:start], self.ids[stop:]]), before + after)


def with_short_expansions(
    text: str, images: Sequence[PromptImage], placeholders: Placeholders
) -> str:
    """The text with an image in place of each placeholder, and one token for each of its pieces."""
    if not placeholders.are_exactly(len(images), text):
        reason = f"must hold {placeholders.text} once for each image, and has {len(images)} images"
        raise InvalidRequest("prompt", reason)
    token = placeholders.token
    short = (token.join(_around_pieces(image.expansion, token)) for image in images)
    return placeholders.pattern.sub(lambda _: next(short), text)


def expanded_length(short: Ints, images: Sequence[PromptImage]) -> int:
    return len(short) + sum(length - 1 for image in images for length in image.expansion.lengths)


def expanded(
    short: Ints, images: Sequence[PromptImage], token_id: int, tokenizer: Tokenizer
) -> PromptTokens:
    """`short` has the ids of what `with_short_expansions` gave."""
    lengths = [length for image in images for length in image.expansion.lengths]
    places = np.flatnonzero(short == token_id)
    if len(places) != len(lengths):
        raise InvalidRequest("prompt", "has text that the tokenizer takes for an image's token")
    repeats = np.ones(len(short), np.int32)
    repeats[places] = lengths
    starts = iter((np.cumsum(repeats)[places] - lengths).tolist())
    placed = []
    for image in images:
        expansion = image.expansion
        span = ImageSpan(
            digest=image.file.digest,
            starts=tuple(islice(starts, len(expansion.lengths))),
            lengths=expansion.lengths,
            grid=expansion.grid,
        )
        around = _around_pieces(expansion, tokenizer.token_text(token_id))
        # White space at its ends may have merged with its neighbours'.
        opening, closing = around[0].lstrip(), around[-1].rstrip()
        before, after = (len(tokenizer.encode(each, False)) for each in (opening, closing))
        placed.append(PlacedImage(image.file, span, range(span.start - before, span.end + after)))
    return PromptTokens(np.repeat(short, repeats), placed)


@contextmanager
def counting_images(images: Sequence[Expansion | ImageSpan]) -> Iterator[None]:
    """Make the error for a prompt that is too long say how much of it is images."""
    try:
        yield
    except ContextTooLong as error:
        if not images:
            raise
        share = f"{sum(sum(each.lengths) for each in images)} of the prompt's tokens are images"
        raise ContextTooLong(error.field, f"{error.reason}; {share}") from None


def _around_pieces(expansion: Expansion, token: str) -> list[str]:
    """The text before each piece, and after the last."""
    text, at, around = expansion.text, 0, []
    for length in expansion.lengths:
        start = text.index(token, at)
        around.append(text[at:start])
        at = start + length * len(token)
        if text.count(token, start, at) != length:
            raise ValueError("An expansion's text does not hold the pieces that it lists.")
    return [*around, text[at:]]


def _moved(image: PlacedImage, by: int) -> PlacedImage:
    span = replace(image.span, starts=tuple(start + by for start in image.span.starts))
    return PlacedImage(image.file, span, range(image.extent.start + by, image.extent.stop + by))
