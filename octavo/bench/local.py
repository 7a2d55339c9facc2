"""Loads a model for the length of one benchmark, behind the three services or as an `LLM`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from octavo.bench.grpc_target import GrpcTarget
from octavo.bench.presets import SHAPES, write_shape
from octavo.bench.report import Report
from octavo.bench.run import Benchmark
from octavo.bench.settings import LocalSettings, TargetSettings
from octavo.supervisor.layout import ServerSettings
from octavo.supervisor.server import local_server
from octavo_core.errors import OctavoError


def load_and_run(
    benchmark: Benchmark, target: TargetSettings, local: LocalSettings, settings: ServerSettings
) -> Report:
    if bool(target.model) == bool(local.shape):
        raise OctavoError("Give one of --model or --shape, to load it, or --url of a server.")
    if target.extra_body is not None or target.tls:
        raise OctavoError("--extra-body and --tls are for a server given by --url.")
    with _model(target, local, settings) as (model, settings):
        if local.offline:
            return _run_offline(benchmark, model, settings)
        with local_server(model, settings) as server:
            return benchmark.against(GrpcTarget(server.grpc_address), target.request_timeout)


@contextmanager
def _model(
    target: TargetSettings, local: LocalSettings, settings: ServerSettings
) -> Iterator[tuple[str, ServerSettings]]:
    if local.shape is None:
        yield str(target.model), settings
        return
    worker = replace(settings.worker, load_format="dummy", served_model_name=local.shape)
    with TemporaryDirectory(prefix="octavo-bench-") as folder:
        write_shape(SHAPES[local.shape], Path(folder))
        yield folder, replace(settings, worker=worker)


def _run_offline(benchmark: Benchmark, model: str, settings: ServerSettings) -> Report:
    from octavo.bench.offline import run_offline
    from octavo.llm import LLM

    workload = benchmark.workload
    if workload.turns > 1 or any(len(each) > 1 for each in workload.recorded):
        raise OctavoError("Conversations of several turns need a server; leave out --offline.")
    if any(level.request_rate for level in benchmark.levels):
        raise OctavoError("--request-rate needs a server; leave out --offline.")
    if settings.replicas.data_parallel_size > 1:
        raise OctavoError("--data-parallel-size needs a server; leave out --offline.")
    flags = asdict(settings.worker) | asdict(settings.parallel) | asdict(settings.planning)
    with LLM(model, **flags) as llm:
        return benchmark.run(
            lambda workload, drawn, level, _: run_offline(llm, workload, drawn, level),
            "octavo.LLM",
            settings.worker.served_model_name or model,
            vocab_size=None,
        )
