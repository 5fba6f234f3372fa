"""The aiohttp application, serving, reload and the console. Start at `app`."""
