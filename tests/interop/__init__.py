"""Checks the gateway against the official A2A SDKs. `scripts/interop` runs it.

An agent (agent_*) takes a port, and serves a card that streams under /streaming/ and one that does not under /plain/.
The first word of a task's first message picks what it does: echo, chunks, message, ask, fail or slow.
It prints "ran TEXT" for each message that it works on, and "canceled TEXT" for each task that it cancels.

A client (client_*) reads one command a line, {url, streaming, method, params, firstOnly}, and answers each with a line,
{events} or {error}. Params and events are JSON in the client's own version of A2A.
"""
