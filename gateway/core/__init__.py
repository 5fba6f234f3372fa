"""The vocabulary that every other package shares: requests, results, failures, executors and the registry."""
