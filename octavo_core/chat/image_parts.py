"""Which parts of a chat's messages are images, in any of the forms that callers write."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_TYPES = ("image_url", "input_image", "image", "image_pil")
_KEYS = ("image_url", "image_pil", "image", "url", "path")  # OpenAI's, vLLM's and transformers'
# By a word in the `type` of a part.
_OTHER_MEDIA = {
    "image_embeds": "embeddings of images",
    "audio": "audio clips",
    "video": "videos",
    "file": "files",
    "document": "documents",
}


def is_image(part: object) -> bool:
    if not isinstance(part, Mapping):
        return False
    kind = part.get("type")
    if kind is None:  # the key speaks for it, as in {"image_url": ...}
        return part.get("image_url") is not None or part.get("image_pil") is not None
    return isinstance(kind, str) and kind in _TYPES


def why_unsupported(part: Mapping[str, Any]) -> str | None:
    """For a part that holds a medium other than text and images."""
    kind = part.get("type") or ("" if "text" in part else " ".join(part))
    for word, media in _OTHER_MEDIA.items():
        if isinstance(kind, str) and word in kind:
            return f"{media} are not supported; send text or images"
    return None


def parts_of(message: object) -> Sequence[Any]:
    """Of a message that has not been validated. It has none if its content is a string."""
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else ()


def images_in(messages: Sequence[object]) -> Iterator[tuple[str, object]]:
    """Each image's field, and what its part holds: a URL, a file's bytes or a Pillow image."""
    for index, message in enumerate(messages):
        for place, part in enumerate(parts_of(message)):
            if is_image(part):
                held = next((part[key] for key in _KEYS if part.get(key) is not None), None)
                url = held.get("url") if isinstance(held, Mapping) else held
                yield f"messages[{index}].content[{place}]", url
