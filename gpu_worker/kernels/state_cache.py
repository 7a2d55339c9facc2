"""What a recurrent layer is given in place of paged keys and values."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True, eq=False)
class StateCache:
    """One layer's recurrent state: a slot for each running request, named by `ForwardBatch.rows`.

    The layer lays a slot out as it likes, and keeps three promises. A request that starts at
    position 0 ignores what the slot holds. After a step, the slot can go on from the end of any of
    that step's drafts, or from before them all. And a copy of its bytes in another slot can too.
    """

    memory: Tensor  # [slots, words] float32; the slots lie any multiple of 16 words apart
    group: int = 0  # it reads no block table, so any cache group's batch will do
