"""The one way through: every call is admitted, routed, attempted and recorded here. Start at `dispatcher`."""
