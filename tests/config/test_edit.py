import os
import stat
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.config.edit import add_agent
from gateway.config.load import ConfigError, read_toml

ENTRY = {"url": "http://127.0.0.1:2", "priority": 3, "headers": {"X.Key": 'a"\\ ${B} é'}}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agents.toml"


@pytest.mark.parametrize(
    "old",
    [
        b"",
        b"# only a comment, with no line end",
        b'\xef\xbb\xbf# mine\r\n[agents.a]   # why\r\nurl = "http://a"\r\n\r\n[callers.me]\r\nkey = "k"\r\n',
        b'agents.a.url = "http://a"\n',
        b'[agents]\na = { url = "http://a" }\n',
    ],
)
def test_every_byte_stays_and_the_line_endings_match(path, old):
    path.write_bytes(old)
    add_agent(path, "new one", ENTRY)
    new = path.read_bytes()
    assert new.startswith(old)
    assert new.count(b"\r\n") == (new.count(b"\n") if b"\r" in old else 0)
    expected = tomllib.loads(old.decode("utf-8-sig"))
    expected.setdefault("agents", {})["new one"] = ENTRY
    assert read_toml(path) == expected


@pytest.mark.parametrize("others", ["", ' a = { url = "http://a" } '])
def test_an_inline_table_of_agents_gets_the_entry_last(path, others):
    before, after = "\ufeff# mine\r\nagents = {", "}  # why\r\n[callers.me]\r\nkey = 'k'\r\n"
    path.write_bytes(f"{before}{others}{after}".encode())
    add_agent(path, "new one", ENTRY)
    new = path.read_bytes().decode()
    assert new.startswith(before + others.rstrip())
    assert new.endswith(after)
    assert list(read_toml(path)["agents"].items())[-1] == ("new one", ENTRY)


def test_the_mode_and_a_symlink_stay(path, tmp_path):
    real = tmp_path / "real.toml"
    real.touch()
    real.chmod(0o640)
    path.symlink_to(real)
    add_agent(path, "new", ENTRY)
    assert path.is_symlink()
    assert stat.S_IMODE(real.stat().st_mode) == 0o640
    assert "new" in read_toml(real)["agents"]


def test_a_new_file_with_a_secret_is_private(path):
    add_agent(path, "new", ENTRY, private=True)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_additions_at_the_same_time_are_all_kept(path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: add_agent(path, f"a{n}", {"url": f"http://a{n}"}), range(16)))
    assert len(read_toml(path)["agents"]) == 16


@pytest.mark.parametrize(
    ("old", "problem"),
    [
        ('[agents.new]\nurl = "http://a"', "already an agent named 'new'"),
        ('[agents.a]\nurl = ["http://a", "http://LOCALHOST:${UNSET_PORT:-2}/"]', "already there, as the agent 'a'"),
        ("[[agents]]", "expected a table"),
        ("[agents", "not valid TOML"),
    ],
)
def test_a_refusal_changes_nothing(path, old, problem):
    path.write_text(old)
    with pytest.raises(ConfigError, match=problem):
        add_agent(path, "new", ENTRY)
    assert path.read_text() == old


def test_a_full_disk_changes_nothing(path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ConfigError):
        add_agent(path, "new", ENTRY)
    assert not list(path.parent.iterdir())
    path.write_text("# mine\n")
    with pytest.raises(ConfigError, match="cannot be written: No space"):
        add_agent(path, "new", ENTRY)
    assert (path.read_text(), list(path.parent.iterdir())) == ("# mine\n", [path])
