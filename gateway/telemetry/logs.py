"""Structured logs on stderr: JSON lines, or readable ones on a terminal."""

import logging
import sys

import structlog

from gateway.core.failure import Failure
from gateway.dispatch.run import Run

_calls = structlog.wrap_logger(structlog.WriteLogger(sys.stderr), [structlog.processors.JSONRenderer()]).bind()


def configure_logs() -> None:
    handler = logging.StreamHandler()
    chain = [structlog.stdlib.ExtraAdder(), structlog.stdlib.add_log_level, structlog.processors.format_exc_info]
    renderer = structlog.processors.JSONRenderer()
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=chain))  # type: ignore[arg-type]
    logging.basicConfig(handlers=[handler], level=logging.INFO)


def log_call(run: Run) -> None:
    record = run.record
    reason = run.outcome.reason.name if isinstance(run.outcome, Failure) else None
    _calls.info(
        "call",
        correlation_id=record.correlation_id,
        run_id=record.id,
        skill=record.skill,
        agent=record.agent,
        state=record.state,
        reason=reason,
    )
