"""Checks stock clients against real agents, through the gateway. `scripts/interop` runs it.

A client or an agent is one file and one row of matrix.py. A Python file runs in the environment that its row names,
whose packages are in requirements/NAME.in. A JavaScript file has those in package.json. What they depend on is pinned
too, so after changing one of those files, run:

    uv pip compile --universal --python-version 3.11 --no-header --no-annotate NAME.in -o NAME.txt
    npm install --package-lock-only --omit-lockfile-registry-resolved

Then delete the `funding` entries from package-lock.json, which is to hold no addresses.

An agent's last argument is its port on 127.0.0.1. The first word of a task's first message picks what it does:

    echo    answers with the message
    chunks  does the same in pieces, a word at a time or smaller
    ask     asks "Which colour?", and then answers "FIRST MESSAGE: SECOND MESSAGE"
    fail    fails with "Out of paint."
    slow    works until it is canceled

It prints "ran TEXT" for each message that it works on, and "canceled TEXT" for each task that it cancels.

A client passes one function to `serve`, in clients/lines.py or clients/lines.mjs. The function gets a command, and its
result goes back to the driver. `TextCaller` and `SdkCaller`, in callers.py, say what those hold.
"""
