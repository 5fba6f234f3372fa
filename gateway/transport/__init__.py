"""HTTP toward agents. No aiohttp exception gets past this package: each becomes a Failure."""
