"""Tensor parallelism: the processes that share one worker's model.

Rank 0 is the worker's own process, and the only one with a core. Every rank runs the same steps on
its share of the model, draws the same tokens, and moves its own KV heads. A worker of size 1 is
rank 0 alone.
"""
