"""From a model's name to its weights in memory. Internal.

`loader.load_model` calls the other files in turn, and none of them calls back.
"""
