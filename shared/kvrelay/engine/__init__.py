"""The model runner, the sampler and the worker that both roles run in. Internal."""
