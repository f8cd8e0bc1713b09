"""Runs the scheduler's steps on a model, the same way on every backend. Internal.

runner       launches a step: forward pass, then sampling
stages       the four parts that a step goes through
batch        a step's chunks -> rows and picks
tables       the chunks' block tables -> an array, or changes to the device's
picks        the picks' sampling parameters -> rules and edits, and picked tokens -> results
histories    the tokens that penalties read -> changes to the device's
grammar      which tokens a grammar allows next
draft_*      the draft model: its passes, its KV, and the odds by which it stops
graphs       the forward pass on Triton, replayed from CUDA graphs where it can be
whole_steps  the stages that also replay drafts and sampling, if they pass the `probe`
lockstep     how a rank gives those up without leaving the others waiting
"""
