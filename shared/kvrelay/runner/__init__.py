"""Runs the scheduler's steps on a model, on any backend. Internal."""
