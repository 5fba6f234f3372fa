"""How load is spread and failures are met: health, limits, the retry budget and the retry loop."""
