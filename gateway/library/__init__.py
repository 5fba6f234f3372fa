"""The gateway inside a Python program, with no server."""
