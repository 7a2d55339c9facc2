"""One step before a replica is announced, for a start whose kernel check has not run any."""

from gpu_worker.checkpoint.blame import blame_weights
from gpu_worker.checkpoint.checkpoint import open_checkpoint
from gpu_worker.engine import Engine
from gpu_worker.runner.dummy_plan import dummy_plan
from octavo_core.errors import StartupError
from octavo_core.protocol.request import Sampling
from octavo_core.settings.worker import WorkerSettings


def require_finite_logits(engine: Engine, model: str, settings: WorkerSettings) -> None:
    plan = dummy_plan(engine.spec, Sampling(max_tokens=1), [0], counts=[1], own_blocks=True)
    if engine.launch(plan).result().errors:
        engine.close()
        raise StartupError(
            blame_weights(open_checkpoint(model, settings).weight_files)
            or "The model's logits are not finite, though its stored weights are. Start without "
            "--kernel-check off to learn whether a kernel is the cause."
        )
