"""Adds an agent to `agents.toml`, and leaves every byte that is there as it is."""

import fcntl
import os
import re
import shutil
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import tomlkit
from yarl import URL

from gateway.config.load import ConfigError, read_toml
from gateway.config.variables import Expansion
from gateway.core.codec import Json

_FIRST_LINE = b"# The agents behind the gateway. `a2a-gateway check` validates this file and prints its routes.\n"


def read_document(path: Path) -> Json:
    return read_toml(path) if path.exists() else {}


def refuse_duplicate(path: Path, document: Json, name: str | None, entry: Json) -> None:
    agents = document.get("agents", {})
    if not isinstance(agents, dict):
        raise ConfigError([f"{path}: agents: expected a table"])
    wanted = _places(entry)
    for other, existing in agents.items():
        if wanted & _places(existing):
            raise ConfigError([f"{path}: this address is already there, as the agent {other!r}."])
    if name in agents:
        raise ConfigError([f"{path}: there is already an agent named {name!r}. Choose another with --name."])


def add_agent(path: Path, name: str, entry: Json, private: bool = False) -> None:
    """Wholly or not at all. `private` makes a new file readable by its owner alone. Raises ConfigError."""
    target = Path(os.path.realpath(path))
    try:
        with _locked(target.parent):
            refuse_duplicate(path, read_document(path), name, entry)
            new = _appended(target.read_bytes() if target.exists() else _FIRST_LINE, name, entry)
            tomllib.loads(new.decode("utf-8-sig"))
            _replace(target, new, 0o600 if private or target.exists() else 0o666)
    except tomllib.TOMLDecodeError:
        advice = "Give each agent an [agents.NAME] table, or add this one by hand."
        raise ConfigError([f"{path}: `agents` is an inline table, which cannot be added to. {advice}"]) from None
    except UnicodeEncodeError:
        raise ConfigError([f"{path}: cannot hold an address or a header that is not UTF-8."]) from None
    except OSError as error:
        raise ConfigError([f"{path}: cannot be written: {error.strerror}"]) from None


def _places(entry: object) -> set[tuple[object, ...]]:
    """An entry's addresses, in a form that is the same for each way of spelling one."""
    urls = Expansion(os.environ).expand(entry.get("url")) if isinstance(entry, dict) else None
    places: set[tuple[object, ...]] = set()
    for text in urls if isinstance(urls, list) else [urls]:
        with suppress(ValueError, TypeError):
            url = URL(text)
            host = "127.0.0.1" if url.host == "localhost" else url.host
            folder = re.sub(r"/\.well-known/agent(-card)?\.json$", "", url.path.rstrip("/"))
            places.add((url.scheme, host, url.port, folder, url.query_string))
    return places


def _appended(old: bytes, name: str, entry: Json) -> bytes:
    lines = [f"[agents.{tomlkit.key(name).as_string()}]"]
    for key, value in entry.items():
        if isinstance(value, dict):
            pairs = (f"{tomlkit.key(inner).as_string()} = {tomlkit.item(value[inner]).as_string()}" for inner in value)
            lines.append(f"{key} = {{ {', '.join(pairs)} }}")
        else:
            lines.append(f"{key} = {tomlkit.item(value).as_string()}")
    newline = b"\r\n" if b"\r\n" in old else b"\n"
    gap = 0 if not old or old.endswith(newline * 2) else 1 if old.endswith(b"\n") else 2
    return old + newline * gap + b"".join(line.encode() + newline for line in lines)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The folder is what is locked, since the file is replaced and may not exist yet."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _replace(target: Path, content: bytes, mode: int) -> None:
    if target.exists():
        # A rename needs no permission on the file, and would overrule whoever made it read-only.
        os.close(os.open(target, os.O_WRONLY))
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            owner = target.stat()
            for user in (-1, owner.st_uid):
                with suppress(PermissionError):
                    os.chown(draft, user, owner.st_gid)
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
