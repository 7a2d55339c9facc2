"""Images in a prompt: what a model takes, what one expands to, and how it reaches a step.

A router never decodes an image. It asks a replica what the image expands to, and puts that text
into the prompt. Runs of one token in it stand for *pieces*, whose embeddings come from the vision
tower. Most images are one piece; a model that cuts an image into tiles has a piece for each.
"""

from dataclasses import dataclass, field

PREPARE_SECONDS = 60.0  # after which a scheduler gives up on an image that it asked a replica for


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageSpec:
    """How a model takes images."""

    placeholder: str  # what its chat template writes for one
    token_id: int  # stands for each embedding of a piece
    max_per_prompt: int
    # The tokens of a piece attend to each other both ways, so no chunk or cache hit ends in one.
    bidirectional: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class EncoderSpec:
    """A replica's limits on encoding images, in embeddings, for each attention rank."""

    step_tokens: int  # a step encodes no more, unless it encodes only one piece
    cache_tokens: int  # the largest image fits


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageFile:
    """An image as its caller sent it: JPEG, PNG or the like."""

    digest: bytes  # see `hashing.image_digest`
    data: bytes = field(repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Expansion:
    """What takes the place of an image's placeholder. It depends on the image and the identity."""

    # Text and not ids, since its ends may merge with their neighbours as they are tokenised.
    text: str
    lengths: tuple[int, ...]  # of each piece, in the order of the text
    grid: tuple[int, ...] = ()  # the rows and columns of its one piece, if rope counts those


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageReply:
    """A replica has decoded and resized an image, or says why it has not."""

    expansion: Expansion | None = None
    error: str = ""  # goes on from the image's name: "is not a JPEG, PNG, ... file"
    unavailable: bool = False  # the fault is the replica's, so another may succeed
    suspect: bool = False  # but it died or hung with this image in hand, which may be the cause
    busy: bool = False  # or it is sound, and other images had all its threads


REPLICA_GONE = ImageReply(error="found that its replica had left", unavailable=True)


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageSpan:
    """Where the pieces of an image lie in a prompt."""

    digest: bytes
    starts: tuple[int, ...]  # rising
    lengths: tuple[int, ...]
    grid: tuple[int, ...] = ()

    @property
    def start(self) -> int:
        return self.starts[0]

    @property
    def end(self) -> int:
        return self.starts[-1] + self.lengths[-1]

    @property
    def num_embeddings(self) -> int:
        return sum(self.lengths)


@dataclass(frozen=True, slots=True, kw_only=True)
class ImagePiece:
    digest: bytes
    index: int


@dataclass(frozen=True, slots=True, kw_only=True)
class EncoderChanges:
    """What a plan does to the encoder cache of one attention rank, in the order of the fields.

    The planner owns that cache. Every piece that a plan's entries read has been encoded by it or
    by an earlier one, and its image has not been released since. Plan 0 finds the cache empty.
    """

    attention_rank: int = 0
    released: tuple[bytes, ...] = ()  # digests
    added: tuple[ImageFile, ...] = ()  # their pieces may be encoded from now on
    encoded: tuple[ImagePiece, ...] = ()
