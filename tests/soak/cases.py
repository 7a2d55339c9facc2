"""The seeded calls that a soak repeats."""

import base64
import io
import random
from dataclasses import dataclass

from PIL import Image

from octavo import SamplingParams

WORDS = ["hello", "world", "the", "thing", "é", "日本", "a", "of"]
GRAMMARS = [
    {"regex": "[a-f]{3}-[0-9]{2}"},
    {"choice": ["yes", "no", "the world"]},
    {"json_schema": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
]
TOOL = {
    "name": "f",
    "parameters": {
        "type": "object",
        "properties": {"a": {"enum": ["x", "y", 7]}},
        "required": ["a"],
        "additionalProperties": False,
    },
}
TOOL_TOKENS = 48
LARGE_BYTES = 20_000  # a router counts no smaller body as open
EMBEDDER, RERANKER = "embedder", "reranker"


@dataclass(frozen=True)
class Case:
    kind: str
    model: str
    prompt: str
    params: SamplingParams
    priority: int
    image: str = ""  # a data URL

    @property
    def is_chat(self) -> bool:
        return self.kind in ("chat", "image", "tool", "logprobs")

    @property
    def messages(self) -> list[dict]:
        text = {"type": "text", "text": self.prompt}
        parts = [{"type": "image_url", "image_url": {"url": self.image}}, text]
        return [{"role": "user", "content": parts if self.image else self.prompt}]

    @property
    def tools(self) -> dict:
        """As chat completions and `AsyncClient` take them."""
        tools = [{"type": "function", "function": TOOL}]
        choice = {"type": "function", "function": {"name": TOOL["name"]}}
        return {"tools": tools, "tool_choice": choice} if self.kind == "tool" else {}

    @property
    def texts(self) -> list[str]:
        """To embed, or to rank against the prompt."""
        words = self.prompt.split()
        return [" ".join(words[start:]) for start in range(min(3, len(words)))]


@dataclass(frozen=True)
class Mix:
    """Kinds and models come with their parts of the traffic."""

    kinds: dict[str, int]
    models: dict[str, int]
    lengths: tuple[int, ...] = (2, 4, 8, 24, 96)
    document_words: int = 120

    def draw(self, count: int, chance: random.Random) -> list[Case]:
        documents = [_words(self.document_words, chance) for _ in range(8)]
        kinds, models = (deal(each, count, chance) for each in (self.kinds, self.models))
        cases = []
        for seed, (kind, model) in enumerate(zip(kinds, models, strict=True)):
            options = {"seed": seed, "max_tokens": chance.choice(self.lengths)} | {
                "grammar": chance.choice(GRAMMARS),
                "n": {"n": 3},
                "long n": {"n": 3},
                "text": {"stop": ["a", "hello"], "top_p": 0.9},
                "chat": {"repetition_penalty": 1.1},
                "logprobs": {"logprobs": 2},
                "tool": {"max_tokens": TOOL_TOKENS},
            }.get(kind, {})
            prompt = chance.choice(documents) if "long" in kind else ""
            prompt += _words(chance.randint(1, 8), chance)
            model = {"embed": EMBEDDER, "rerank": RERANKER}.get(kind, model)
            image = _image(chance) if kind == "image" else ""
            params = SamplingParams(**options)
            cases.append(Case(kind, model, prompt, params, chance.randint(0, 2), image))
        return cases


def deal(parts: dict[str, int], count: int, chance: random.Random) -> list[str]:
    """Each at least once, and otherwise by its part."""
    dealt = [*parts, *chance.choices(list(parts), list(parts.values()), k=count - len(parts))]
    return chance.sample(dealt, count)


def _words(number: int, chance: random.Random) -> str:
    return " ".join(chance.choices(WORDS, k=number))


def _image(chance: random.Random) -> str:
    """One of a few, so that they are also found in caches."""
    pixels, file = random.Random(chance.randrange(4)).randbytes(3 * 44 * 36), io.BytesIO()
    Image.frombytes("RGB", (44, 36), pixels).save(file, "PNG")
    data = file.getvalue().ljust(LARGE_BYTES, b"\0")
    return "data:image/png;base64," + base64.b64encode(data).decode()
