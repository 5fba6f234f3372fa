"""The door for OpenAI-style chat clients, to which each skill is a model."""
