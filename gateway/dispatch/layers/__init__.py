"""One rule each. `Dispatcher._stack` says in which order they apply, and why."""
