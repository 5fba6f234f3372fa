"""One gateway, on an SQLite file that gets locked and a disk that gets full."""

from tests.bench.lab import Lab
from tests.chaos.faults import STORE_FULL, STORE_LOCKED, full_disk, locked_file
from tests.chaos.fleet import Fleet
from tests.chaos.trial import Trial
from tests.chaos.verdict import Check, Evidence


async def single(lab: Lab, calls: int, rounds: int, seed: int) -> tuple[Evidence, list[Check]]:
    fleet, store = await Fleet(lab).start(), lab.folder / "gateway.db"
    trial = Trial(lab, fleet, fleet.settings() | {"gateway": {"store": str(store)}}, seed)
    await trial.start_gateways(1)
    (gateway,) = trial.gateways
    outages = [
        lambda: trial.saboteur.outage(STORE_LOCKED, locked_file(store), trial.ready),
        lambda: trial.saboteur.outage(STORE_FULL, full_disk(gateway), trial.ready),
    ]
    return await trial.run(gateway.port, calls, rounds, outages)
