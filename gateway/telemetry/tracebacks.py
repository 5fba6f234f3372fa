"""Tracebacks without their exceptions' messages, which often quote a caller's content."""

import errno
import logging
import traceback
from collections.abc import Iterator

MAX_EXCEPTIONS = 10


def drop_exception_messages(record: logging.LogRecord) -> bool:
    """A logging filter. `exception` is for structured handlers, and `exc_text` for the standard formatter."""
    if record.exc_info and (error := record.exc_info[1]) is not None:
        record.exception = record.exc_text = "\n".join(_describe(error, "", []))
    record.exc_info = None
    return True


def _describe(error: BaseException, relation: str, seen: list[BaseException]) -> Iterator[str]:
    if len(seen) >= MAX_EXCEPTIONS or any(error is other for other in seen):
        return
    seen.append(error)
    kind = type(error)
    name = kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"
    if isinstance(error, OSError) and isinstance(error.errno, int) and error.errno in errno.errorcode:
        name += f" ({errno.errorcode[error.errno]})"
    yield relation + name
    # No source lines: reading them would block the event loop, and fails when descriptors have run out.
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    for code, line in frames[-50:]:
        yield f'  File "{code.co_filename}", line {line}, in {code.co_name}'
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _describe(member, "containing ", seen)
    if error.__cause__ is not None:
        yield from _describe(error.__cause__, "caused by ", seen)
    elif error.__context__ is not None and not error.__suppress_context__:
        yield from _describe(error.__context__, "while handling ", seen)
