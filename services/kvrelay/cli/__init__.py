"""The `kvrelay` command. Its flags are public; these modules are internal.

`main` declares the commands, and `options` makes their flags from settings classes. `up` runs a
local cluster of `child` processes, and `remote` talks to a running cluster.
"""
