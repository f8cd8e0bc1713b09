"""Runs in which every worker has a host tier, and prompts keep evicting each other into it."""

from tests.simulation.world import World


def simulate_churn(seed):
    world = World(seed)
    scenario = world.scenario
    scenario.host_blocks = {
        role: world.rng.choice((blocks // 2, 3 * blocks))
        for role, blocks in scenario.num_blocks.items()
    }
    scenario.repeat_requests(world.rng, 8)
    return world.run()
