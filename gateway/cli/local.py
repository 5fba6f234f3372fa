"""For the commands that work from the config file, in this process."""

from collections.abc import Iterator
from contextlib import contextmanager

from gateway.cli.exits import Exit, Stop
from gateway.core.failure import Failure, Reason


@contextmanager
def reported() -> Iterator[None]:
    """Turns what a file or a machine can be at fault for into lines for the user."""
    from gateway.config.load import ConfigError

    try:
        yield
    except ConfigError as error:
        raise Stop(Exit.MISTAKE, *error.problems, error={"message": str(error), "problems": error.problems}) from None
    except Failure as failure:
        if failure.reason is Reason.STORE_UNAVAILABLE and not failure.ran:
            advice = "Set `store` under [gateway] to a place that can be written to."
            raise Stop(Exit.NOTHING_RAN, f"Cannot use the store: {failure.detail}. {advice}") from None
        raise Stop.from_error(failure.to_json()) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Stop(Exit.MISTAKE, f"{error.filename}: {error.strerror}" if error.filename else str(error)) from None
