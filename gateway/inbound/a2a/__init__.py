"""The gateway as an A2A agent: messages, tasks, cards and webhooks."""
