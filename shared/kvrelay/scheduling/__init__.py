"""Decides which tokens a worker computes next. Pure. Internal.

scheduler   continuous batching: admits, preempts, and plans each step
flights     the steps in flight: the blocks that they keep, and what their results change
shares      fair shares among tenants and requests, which frontends use too
seats       who gets into the batch, who is in the next step, and who gives way
blocks      which blocks a sequence gets, lets go of, and finds in the cache
sequence    one run of tokens, and the blocks that hold its KV
drafting    speculation: which streams get drafts, with these parts
  guesser, lookup   a stream's sources of drafts, and their chances
  step_costs        what drafts add to a step's time
  draft_lengths     how many each stream gets
  draft_rows        their blocks, and what is kept of them
step        a planned step and its results, as the runner sees them
"""
