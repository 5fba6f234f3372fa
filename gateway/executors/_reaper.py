"""Ends the processes of commands whose gateway was killed.

The gateway runs this file as a program and holds its stdin open, so the end of that input means that the gateway is
gone. It imports only the standard library, to start quickly and stay small.
"""

import os
import signal
import sys
import time

GRACE_SECONDS = 1.0
"""How long processes get between SIGTERM and SIGKILL."""
MARK = "GATEWAY_PROCESS_ID"
"""The environment variable whose value is unique to one start of a command."""


def process_groups(leaders: dict[int, bytes]) -> set[int]:
    """The groups of these session leaders and, where /proc shows them, of all that the leaders started.

    A daemon has neither its leader's session nor its ancestors. It is known by the `MARK` that it inherited.
    """
    marks = {b"%b=%b" % (MARK.encode(), mark) for mark in leaders.values()}
    children: dict[int, list[int]] = {}
    group_of: dict[int, int] = {}
    pending = []
    try:
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    except OSError:
        pids = []
    for pid in pids:
        try:
            with open(f"/proc/{pid}/stat", "rb") as stat:
                parent, group_of[pid], session = map(int, stat.read().rpartition(b")")[2].split()[1:4])
        except (OSError, ValueError):
            continue
        children.setdefault(parent, []).append(pid)
        if session in leaders or not marks.isdisjoint(_environment(pid)):
            pending.append(pid)
    groups = set(leaders)
    while pending:
        pid = pending.pop()
        groups.add(group_of[pid])
        pending += children.pop(pid, [])
    return groups


def _environment(pid: int) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/environ", "rb") as environ:
            return environ.read().split(b"\0")
    except OSError:
        return []


def signal_groups(groups: set[int], number: int) -> None:
    for group in groups:
        try:
            os.killpg(group, number)
        except (ProcessLookupError, PermissionError):
            continue


def main() -> None:
    """Each line of input is a command's process id: with its mark when it starts, and alone when it has ended."""
    # A service manager signals every process of the service. This one must last as long as the gateway does.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    running: dict[int, bytes] = {}
    for pid, *mark in map(bytes.split, sys.stdin.buffer):
        if mark:
            running[int(pid)] = mark[0]
        else:
            running.pop(int(pid), None)
    if running:
        groups = process_groups(running)
        signal_groups(groups, signal.SIGTERM)
        time.sleep(GRACE_SECONDS)
        signal_groups(groups | process_groups(running), signal.SIGKILL)


if __name__ == "__main__":
    main()
