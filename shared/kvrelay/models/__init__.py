"""What a model computes. Internal.

config     reads config.json, and hands it to its family
wrappers   finds the text model in a checkpoint that holds more
families/  a file for each, which turns the config into the next two
spec       what each layer computes
table      the parameters: their names, shapes, and division among ranks
groups     where each layer keeps its KV or its state
decoder    runs a spec on a backend, through `layers`, `delta_net` and `rotary`

Only the last two lines need torch.
"""
