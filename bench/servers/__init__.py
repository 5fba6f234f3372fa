"""The programs that run beside the gateway, each as `python -m bench.servers.NAME`."""
