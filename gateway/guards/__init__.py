"""Guards pass, change or refuse what goes to an agent and what comes back. `dispatch/layers/guards.py` applies them."""
