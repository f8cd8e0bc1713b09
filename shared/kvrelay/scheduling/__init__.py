"""The block pool, its prefix cache and the scheduler. Pure. Internal."""
