"""Calls that wait for a person: the rules, the approvers' side, and taking over from a process that has stopped."""
