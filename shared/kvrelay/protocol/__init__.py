"""Typed messages and the handoff's transition table. Pure. Internal."""
