"""Spans for calls, steps and attempts. This module is imported only when something is to export them."""

import logging
import threading
from collections.abc import Iterable
from dataclasses import dataclass

from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import (
    NonRecordingSpan,
    Span,
    SpanContext,
    SpanKind,
    StatusCode,
    TraceFlags,
    TraceState,
    set_span_in_context,
)

from gateway.core.codec import Json
from gateway.core.directory import Directory
from gateway.core.failure import Failure, Reason
from gateway.core.result import ERROR_STATES
from gateway.runs.run import Run
from gateway.telemetry.facts import delegates, outcome_of, plain

log = logging.getLogger("gateway")
CLOSE_SECONDS = 5.0
_ERRORS = ERROR_STATES | Reason.__members__.keys()


@dataclass(slots=True)
class _Spans:
    run: Span
    earlier: int
    """How much of the timeline was there already, as it is for a resumed run."""
    attempt: Span | None = None


class _Ids(RandomIdGenerator):
    """A root span takes the trace id that its run was recorded under."""

    trace_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id


class Tracing:
    def __init__(self, exporters: Iterable[SpanExporter], name: str, directory: Directory) -> None:
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: name}))
        self._directory = directory
        self._ids = _Ids()
        self._provider = TracerProvider(resource=resource, id_generator=self._ids, shutdown_on_exit=False)
        for exporter in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("a2a-gateway")

    def run_began(self, run: Run) -> None:
        call, trace = run.call, run.observed.trace
        self._ids.trace_id = trace_id = int(trace.trace_id, 16)
        parent = None
        if trace.inherited:
            flags = TraceFlags(int(trace.flags, 16))
            state = TraceState.from_header([trace.state]) if trace.state else None
            parent = NonRecordingSpan(SpanContext(trace_id, int(trace.span_id, 16), run.parent is None, flags, state))
        if method := call.origin.method:
            rpc = {"rpc.system.name": "jsonrpc", "rpc.method": method, "jsonrpc.protocol.version": "2.0"}
            span = self._start(run, method, SpanKind.SERVER, parent, rpc)
        else:
            name = plain(f"step {call.skill or ''}".strip()) if run.parent else "call"
            span = self._start(run, name, SpanKind.INTERNAL, parent, {})
        run.observed.span = _Spans(span, len(run.record.timeline))

    def attempt_began(self, run: Run, attempt: Json) -> None:
        name = attempt["agent"]
        agent = self._directory.registry.agents.get(name)
        if agent and delegates(agent):
            operation, key = "invoke_workflow", "gen_ai.workflow.name"
        else:
            operation, key = "invoke_agent", "gen_ai.agent.name"
        kind = SpanKind.CLIENT if run.holds_tasks or (agent and agent.endpoints[0].address) else SpanKind.INTERNAL
        attributes = {
            "gen_ai.operation.name": operation,
            key: name,
            "a2a_gateway.attempt": attempt["attempt"],
            "a2a_gateway.endpoint": attempt["replica"],
        }
        run.observed.span.attempt = self._start(run, f"{operation} {name}", kind, run.observed.span.run, attributes)

    def attempt_ended(self, run: Run, attempt: Json) -> None:
        span, run.observed.span.attempt = run.observed.span.attempt, None
        if span and span.is_recording():
            record = run.record
            ids = {"a2a_gateway.task.id": record.remote_task, "gen_ai.conversation.id": record.remote_context}
            _end(span, run, attempt["outcome"], ids)

    def run_ended(self, run: Run) -> None:
        if run.observed.span is None or not run.observed.span.run.is_recording():
            return
        span, record = run.observed.span.run, run.record
        for entry in record.timeline[run.observed.span.earlier :]:
            if entry["kind"] in ("wait", "queue", "passed"):
                facts = {f"a2a_gateway.{key}": entry[key] for key in entry.keys() & {"ms", "agent", "why"}}
                at = int(record.started * 1e9 + entry["at"] * 1e6)
                span.add_event(entry["kind"], facts, at)
        attributes = {
            "a2a_gateway.run.id": record.id,
            "a2a_gateway.correlation.id": record.correlation_id,
            "a2a_gateway.caller": record.caller or None,
            "a2a_gateway.mode": record.mode,
            "a2a_gateway.attempts": record.attempts,
            "a2a_gateway.task.id": record.task_id,
            "gen_ai.conversation.id": record.context_id,
        }
        if run.call.origin.method and isinstance(run.outcome, Failure):
            attributes["rpc.status_code"] = str(run.outcome.reason.value)
        _end(span, run, outcome_of(run), attributes)

    def close(self) -> None:
        """The SDK would wait half a minute for a collector that is down, and has no setting for that."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(CLOSE_SECONDS)
        if flushing.is_alive():
            log.warning("the last spans were not exported in time")

    def _start(self, run: Run, name: str, kind: SpanKind, parent: Span | None, attributes: Json) -> Span:
        """Also makes the span the parent of whatever the run calls next."""
        context = set_span_in_context(parent, Context()) if parent else Context()
        span = self._tracer.start_span(name, context, kind, attributes)
        ids, observed = span.get_span_context(), run.observed
        observed.trace = observed.trace._replace(
            span_id=f"{ids.span_id:016x}", flags=f"{ids.trace_flags:02x}", inherited=True
        )
        return span


def _end(span: Span, run: Run, outcome: str, attributes: Json) -> None:
    record = run.record
    attributes |= {
        "a2a_gateway.skill": record.skill,
        "a2a_gateway.agent": record.agent,
        "a2a_gateway.rule": record.rule,
        "a2a_gateway.outcome": outcome,
    }
    if outcome in _ERRORS:
        attributes["error.type"] = outcome
        span.set_status(StatusCode.ERROR)
    span.set_attributes(
        {key: plain(value) if type(value) is str else value for key, value in attributes.items() if value is not None}
    )
    span.end()
