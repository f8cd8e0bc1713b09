"""Sizes the two pools.

controller   the loop: reads the sizes, takes orders, asks the planner, resizes
watcher      collects the workers' heartbeats
meter        heartbeats -> a pool's load and speed
demand       load and speed -> how many workers are needed
planner      demand -> sizes, within the limits and targets in `policy`
driver       how sizes are set: `kubernetes`, or `local` (with `gpu_slices`) for `kvrelay up`
"""
