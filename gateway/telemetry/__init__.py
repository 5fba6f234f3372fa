"""What the gateway tells its operator: logs, metrics, traces and the audit log."""
