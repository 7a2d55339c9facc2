"""The tokens of a prompt's images: from their placeholders to their spans."""

from dataclasses import dataclass

from octavo_core.protocol.images import Expansion, ImageFile


@dataclass(frozen=True, slots=True)
class PromptImage:
    """What has become of one of `image_sources`."""

    file: ImageFile
    expansion: Expansion
