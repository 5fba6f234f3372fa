"""Push notifications. The gateway follows each task and calls the webhook itself, whatever the agent supports."""
