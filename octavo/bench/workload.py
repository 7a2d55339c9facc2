"""What to send: how many requests, how long, and what they share.

The seed fixes the lengths, so that every run and every server gets the same amount of work. The
tokens are new each time, so that no run finds the one before it in a prefix cache.
"""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from octavo_core.api.call import Chat
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.errors import OctavoError

FIRST_TOKEN_ID = 10  # most vocabularies begin with their special tokens
LONGEST = 10_000_000  # tokens
# Common enough that tokenizers spell each, with the space before it, as one token.
WORDS = re.findall(
    r"\w+",
    """about after air always animal answer area back before best black blue boat body book both
    bring call car care carry center change children city class close cold color come country
    course cover cut dark day deep dog door down draw early earth east end even example eye face
    family far fast field find fire first fish food form free friend full game give good great
    green ground group grow half hand hard head hear help high hold home hour house idea keep kind
    land large last late learn leave letter life light line list little live long look low make
    map mark mind money morning move music name near never new next night north number old open
    order page paper part people place plan play point power question read real red river road
    rock room run school sea second short side small song sound south space star start story sun
    table talk thing think time town tree turn under voice walk watch water white wind word work""",
)

Prompt = str | Sequence[int] | Chat  # what a server can be sent


class Span(NamedTuple):
    """Lengths from `least` to `most`, all equally likely."""

    least: int
    most: int

    @classmethod
    def parse(cls, flag: str, text: str) -> Self:
        if match := re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", text):
            span = cls(int(match[1]), int(match[2] or match[1]))
            if 1 <= span.least <= span.most <= LONGEST:
                return span
        raise OctavoError(
            f"{flag} must be a length such as 128 or a range such as 100-1024, "
            f"from 1 to {LONGEST}, not {text!r}."
        )

    def draw(self, count: int, source: random.Random) -> list[int]:
        return [source.randint(self.least, self.most) for _ in range(count)]

    def __str__(self) -> str:
        return str(self.least) if self.least == self.most else f"{self.least}-{self.most}"


@dataclass(frozen=True, slots=True)
class Turn:
    prompt: Prompt
    max_tokens: int


# Most have one turn. In a longer one every turn is a Chat that holds only its new messages.
Conversation = Sequence[Turn]


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str = "synthetic"
    count: int
    inputs: Span
    outputs: Span
    prefix_len: int = 0
    num_prefixes: int = 1
    turns: int = 1
    text: bool = False
    vocab_size: int = 32_000
    concurrency: int | None = None  # None sends them all at once
    params: SamplingParams = field(default=SamplingParams(temperature=0.0, ignore_eos=True))
    seed: int = 0
    recorded: Sequence[Conversation] = ()  # from a file, in place of random ones

    def draw(self) -> list[Conversation]:
        if self.recorded:
            return list(self.recorded[: self.count])
        lengths, fresh = random.Random(self.seed), random.Random()
        inputs = iter(self.inputs.draw(self.count * self.turns, lengths))
        outputs = iter(self.outputs.draw(self.count * self.turns, lengths))
        prefixes = [self._ids(self.prefix_len, fresh) for _ in range(self.num_prefixes)]
        conversations: list[Conversation] = []
        for index in range(self.count):
            turns = []
            for number in range(self.turns):
                shared = [] if number else prefixes[index % self.num_prefixes]
                prompt = self._prompt(shared + self._ids(next(inputs), fresh))
                turns.append(Turn(prompt, next(outputs)))
            conversations.append(turns)
        return conversations

    def _ids(self, count: int, source: random.Random) -> list[int]:
        return source.choices(range(FIRST_TOKEN_ID, self.vocab_size), k=count)

    def _prompt(self, ids: list[int]) -> Prompt:
        if not self.text and self.turns == 1:
            return ids
        # A reply comes back over HTTP as text alone, so a chat must be text to carry it on.
        words = " ".join(WORDS[each % len(WORDS)] for each in ids)
        return words if self.turns == 1 else Chat([{"role": "user", "content": words}])
