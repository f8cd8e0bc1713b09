"""Runs the scheduler's steps on a model, the same way on every backend. Internal.

runner   launches a step: forward pass, then sampling
batch    a step's chunks -> rows and picks
picks    the picks' sampling parameters -> rules and edits, and picked tokens -> results
grammar  which tokens a grammar allows next
draft_*  the draft model: its passes, its KV, and the odds by which it stops
graphs   the forward pass on Triton, replayed from CUDA graphs where it can be
"""
