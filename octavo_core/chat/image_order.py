"""Which image each placeholder in a prompt stands for.

Placeholders are all alike, and a template may move a message or leave out its images. So the
conversation is rendered once more, with a tag before each image.
"""

import re
import secrets
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby

from octavo_core.chat.messages import Conversation, ImagePart, Message, Part, TextPart
from octavo_core.errors import InvalidRequest
from octavo_core.text.placeholders import Placeholders


class MisplacedImage(InvalidRequest):
    """The template does not show an image exactly once."""


def misplaced(image: ImagePart, fault: str = "leave it out of the prompt") -> MisplacedImage:
    reason = f"is an image, and this model's chat template would {fault} (--chat-template)"
    return MisplacedImage(image.field, reason)


def image_order(
    conversation: Conversation,
    prompt: str,
    placeholders: Placeholders,
    render: Callable[[Conversation], str],
) -> list[ImagePart]:
    """Raises `MisplacedImage`, or whatever `render` raises."""
    images = conversation.images
    stem = f"octavo{secrets.token_hex(8)}n"  # which no caller's text holds
    tags = {image: f"{stem}{number}x" for number, image in enumerate(images)}
    messages = [replace(each, parts=tuple(_tagged(each, tags))) for each in conversation.messages]
    traced = render(replace(conversation, messages=tuple(messages)))
    signs = re.findall(f"{stem}[0-9]+x|{placeholders.pattern.pattern}", traced)
    for image, tag in tags.items():
        if signs.count(tag) != 1:
            raise misplaced(image, "repeat it") if tag in signs else misplaced(image)
    order = sorted(images, key=lambda image: signs.index(tags[image]))
    # A template may write a message's images before or after all of its text, and so its tags.
    homes = {image: at for at, each in enumerate(conversation.messages) for image in each.images}
    for _, group in groupby(order, homes.__getitem__):
        neighbours = list(group)
        own, signs = signs[: 2 * len(neighbours)], signs[2 * len(neighbours) :]
        if (shown := own.count(placeholders.text)) < len(neighbours):
            raise misplaced(neighbours[shown])
        if shown > len(neighbours):
            raise misplaced(neighbours[0], "repeat it")
    if signs:
        raise misplaced(neighbours[0], "repeat it")
    if not placeholders.are_exactly(len(images), prompt):
        raise misplaced(order[-1], "not write its placeholder exactly once")
    return order


def _tagged(message: Message, tags: dict[ImagePart, str]) -> Iterator[Part]:
    for part in message.parts:
        if isinstance(part, ImagePart):
            yield TextPart(tags[part])
        yield part
