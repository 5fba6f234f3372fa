"""Python clients for a running gateway. `Client` needs only the standard library's HTTP, so it imports quickly."""
