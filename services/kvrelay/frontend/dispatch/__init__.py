"""Sends prompts to workers and hears their tokens, whatever fails on the way."""
