"""What the router knows of one HTTP request or gRPC call, from its first byte to its last."""

from dataclasses import dataclass, field

from router.admission.bodies import OpenBody
from router.keys import NO_KEY, Key
from router.routing.adapter_catalog import KnownAdapter
from router.timing import CallTiming, Stages


@dataclass(slots=True, eq=False)
class Exchange:
    """It makes one call of the dispatcher for each of its prompts."""

    # These three are the server's own words, so they may be logged and become labels.
    route: str = ""
    model: str = ""  # the base model
    adapter: str = ""
    # What that name meant to the first of its prompts, and so means to them all.
    bound_adapter: KnownAdapter | None = None
    request_id: str = ""
    label: str = ""  # the caller's own id, from a header or from the body
    key: Key = NO_KEY
    body: OpenBody | None = None  # the images that are fetched for it count as part of that
    prompts: int = 1
    answered: int = 0  # prompts of which every choice has reached its end
    prompt_tokens: int = 0  # of the prompts that have been prepared
    charged: bool = False  # whether those have been taken from the key's rate
    rate_headers: dict[str, str] = field(default_factory=dict)
    failure: tuple[str, str] | None = None  # the reason, and a detail that quotes no prompt
    stages: Stages = field(default_factory=Stages)
    calls: list[CallTiming] = field(default_factory=list)  # one for each prompt that has begun
