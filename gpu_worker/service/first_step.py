"""One step before a replica is announced, for a start whose kernel check has not run any."""

from gpu_worker.engine import Engine
from gpu_worker.runner.dummy_plan import dummy_plan
from octavo_core.errors import StartupError
from octavo_core.protocol.request import Sampling


def require_finite_logits(engine: Engine) -> None:
    plan = dummy_plan(engine.spec, Sampling(max_tokens=1), [0], counts=[1], own_blocks=True)
    if engine.launch(plan).result().errors:
        engine.close()
        raise StartupError(
            "The model's logits are not finite. Start without --kernel-check off to learn whether "
            "its weights or a kernel are the cause."
        )
