"""OpenTelemetry traces. The spans of a request are all made from its record, once it has ended."""

import logging
import os
from collections.abc import Callable, Iterator
from threading import Thread
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from octavo_core.errors import StartupError
from octavo_core.frontend.phases import Phase
from octavo_core.runtime.version import installed_version
from router.admission.exchange import Exchange
from router.records.record import ChoiceRecord, RequestRecord

FLUSH_SECONDS = 3.0  # a collector that is down delays a shutdown by this
# Spans that wait for the collector. The SDK's 2,048 are a fraction of a busy second.
MAX_QUEUED_SPANS = 16384

_INSECURE_VARIABLES = "OTEL_EXPORTER_OTLP_TRACES_INSECURE", "OTEL_EXPORTER_OTLP_INSECURE"

Attributes = dict[str, Any]


class Tracing:
    def __init__(self, endpoint: str) -> None:
        named = Resource.create().attributes["service.name"]
        ours = {"service.name": "octavo"} if str(named).startswith("unknown_service") else {}
        self._provider = TracerProvider(resource=Resource.create(ours), shutdown_on_exit=False)
        most = None if "OTEL_BSP_MAX_QUEUE_SIZE" in os.environ else MAX_QUEUED_SPANS
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint), most))
        self._tracer = self._provider.get_tracer("octavo", installed_version())
        self._propagator = TraceContextTextMapPropagator()
        # It would log each malformed trace header, in its sender's words.
        logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)

    def export(
        self, exchange: Exchange, record: RequestRecord, header: Callable[[str], str | None]
    ) -> str:
        """Queues the spans, and returns their trace's id if it was sampled."""
        origin = round(record.arrived * 1e9)

        def at(seconds: float) -> int:
            return origin + round(seconds * 1e9)

        caller = self._propagator.extract(
            {name: value for name in self._propagator.fields if (value := header(name))}
        )
        span = self._tracer.start_span(
            "llm_request", caller, trace.SpanKind.SERVER, start_time=origin
        )
        if not span.is_recording():
            return ""
        span.set_attributes(_request_attributes(exchange, record))
        if record.failure:
            span.set_attribute("error.type", record.failure)
            span.set_status(trace.StatusCode.ERROR, record.detail or record.failure)
        parent = trace.set_span_in_context(span)
        for name, start, seconds, attributes in _children(record):
            child = self._tracer.start_span(
                name, parent, attributes=attributes, start_time=at(start)
            )
            child.end(at(start + seconds))
        span.end(at(record.seconds))
        return trace.format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        """Sends what is left. The SDK would wait 30 s for a collector, and takes no other limit."""
        flushing = Thread(target=self._provider.shutdown, name="traces", daemon=True)
        flushing.start()
        flushing.join(FLUSH_SECONDS)


def _exporter(endpoint: str) -> SpanExporter:
    variables = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
    name = next((name for name in variables if os.environ.get(name)), variables[0])
    match os.environ.get(name) or "grpc":
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            # As in vLLM, grpc://HOST and a bare HOST are plain. The SDK uses TLS for https://.
            is_set = any(os.environ.get(each) for each in _INSECURE_VARIABLES)
            return over_grpc.OTLPSpanExporter(endpoint, insecure=None if is_set else True)
        case "http/protobuf" if endpoint.startswith(("http://", "https://")):
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

            return over_http.OTLPSpanExporter(endpoint)
        case "http/protobuf":
            example = "http://HOST:4318/v1/traces"
            raise StartupError(f"With {name}, --otlp-traces-endpoint must look like {example}.")
        case other:
            raise StartupError(f"{name} must be grpc or http/protobuf, not {other!r}.")


def _request_attributes(exchange: Exchange, record: RequestRecord) -> Attributes:
    attributes: Attributes = {
        "gen_ai.request.id": record.request_id,
        "gen_ai.response.id": record.request_id,
        "gen_ai.latency.e2e": record.choices[0].seconds if record.choices else record.seconds,
        "octavo.route": record.route,
        "octavo.key": record.key,
    }
    if record.model:
        name = record.adapter or record.model
        attributes["gen_ai.request.model"] = attributes["gen_ai.response.model"] = name
    if record.adapter:
        attributes["octavo.base_model"] = record.model
    if not record.choices:
        return attributes
    attributes["octavo.system_fingerprint"] = record.system_fingerprint
    if not record.is_pooled and (prepared := exchange.calls[record.choices[0].prompt].prepared):
        sampling = prepared.requests[0].sampling
        attributes |= {
            "gen_ai.request.max_tokens": sampling.max_tokens,
            "gen_ai.request.temperature": sampling.temperature,
            "gen_ai.request.top_p": sampling.top_p,
            "gen_ai.request.n": len(prepared.requests),
            "gen_ai.request.choice.count": len(prepared.requests),
            "gen_ai.response.finish_reasons": [
                output.finish_reason or "abort"
                for output in exchange.calls[record.choices[0].prompt].outputs()
            ],
        }
    return attributes | _usage(record) | _latencies(record.choices[0])


def _usage(record: RequestRecord) -> Attributes:
    """Under vLLM's names, and under those that have since become OpenTelemetry's."""
    return {
        "gen_ai.usage.prompt_tokens": record.prompt_tokens,
        "gen_ai.usage.completion_tokens": record.completion_tokens,
        "gen_ai.usage.num_sequences": record.choice_count,
        "gen_ai.usage.input_tokens": record.prompt_tokens,
        "gen_ai.usage.output_tokens": record.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
        "octavo.restored_tokens": record.restored_tokens,
        "octavo.transferred_tokens": record.transferred_tokens,
    }


def _latencies(choice: ChoiceRecord) -> Attributes:
    attributes: Attributes = {
        "gen_ai.latency.time_in_queue": choice.queue_seconds,
        "gen_ai.latency.time_in_model_prefill": choice.prefill_seconds,
        "gen_ai.latency.time_in_model_decode": choice.decode_seconds,
        "gen_ai.latency.time_in_model_inference": choice.prefill_seconds + choice.decode_seconds,
        "octavo.preemptions": choice.preemptions,
        "octavo.migrations": choice.migrations,
    }
    if choice.first_token_seconds is not None:
        attributes["gen_ai.latency.time_to_first_token"] = choice.first_token_seconds
    return attributes


def _children(record: RequestRecord) -> Iterator[tuple[str, float, float, Attributes]]:
    """The phases of the slowest choice, each with its start and its length."""
    stages = {f"octavo.{stage}_seconds": seconds for stage, seconds in record.stages.items()}
    yield "prepare", 0.0, sum(stages.values()), stages
    for phase in record.choices[0].phases if record.choices else ():
        yield phase.name, phase.start, phase.seconds, _phase_attributes(phase)


def _phase_attributes(phase: Phase) -> Attributes:
    named = {
        "replica": phase.replica,
        "route_reason": phase.route_reason,
        "ended_by": phase.ended_by,
        "cached_tokens": phase.cached_tokens,
        "restored_tokens": phase.restored_tokens or None,
        "transferred_tokens": phase.transferred_tokens or None,
        **{f"wait.{reason}_seconds": seconds for reason, seconds in phase.waits.items()},
    }
    return {f"octavo.{name}": value for name, value in named.items() if value not in ("", None)}
