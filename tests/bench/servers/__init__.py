"""The programs that run beside the gateway, each as `python -m tests.bench.servers.NAME`."""
