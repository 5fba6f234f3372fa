"""What the gateway costs, beside a bare byte pipe and a relay built on the official SDK."""
