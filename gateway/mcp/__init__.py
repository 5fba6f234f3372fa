"""The Model Context Protocol as it is on the wire, with no I/O. The door, the executor and the bridge share it."""
