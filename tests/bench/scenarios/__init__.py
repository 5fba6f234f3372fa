"""Each scenario takes a rig and yields figures. The first line of its docstring is its heading."""

from tests.bench.scenarios import calls, chat, features, limits, mcp, payloads, rest, scale

SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        calls.calls,
        calls.translation,
        calls.latency,
        chat.chat,
        mcp.mcp,
        rest.rest,
        payloads.chunks,
        payloads.streams,
        payloads.files,
        limits.limits,
        limits.memory,
        scale.fleet,
        scale.store,
        scale.start,
        features.chain,
        features.batches,
        features.executors,
        features.workflows,
        features.redis,
        features.traces,
        features.library,
        features.cli,
    )
}
