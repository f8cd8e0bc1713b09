"""Sizes the two pools."""
