"""A client for what the `openai` package lacks."""
