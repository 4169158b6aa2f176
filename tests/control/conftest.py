import asyncio

import pytest
from toys import toy

import sapwood
from sapwood.algorithms.credit import assign_advantages
from sapwood.commands.launch import setup_of


@pytest.fixture
def config_of(tmp_path):
    base = {
        "output_dir": str(tmp_path / "run"),
        "loop": {"iterations": 2, "batch_size": 2, "epochs": 2, "num_substeps": 2},
        "eval": {"max_tasks": 4},
    }
    return lambda *overrides, env=None, **sections: sapwood.load_config(
        base | {"env": env or toy("Corridor")} | sections, overrides
    )


@pytest.fixture
def batches():
    """The episodes of each step, with their advantages, as the loop would hand them to the learner."""

    async def play(config, steps):
        setup, played = setup_of(config), []
        try:
            collector, learner = await setup.open(), setup.new_learner()
            for step in range(1, steps + 1):
                groups = learner.add_reference_and_values(await collector.collect(learner.snapshot(), step, 0), step)
                groups = assign_advantages(groups, config.loop, 0.0)
                learner.update(groups, step, 0.0, 0.0)
                played.append([episode for group in groups for episode in group])
        finally:
            await setup.close()
        return played

    return lambda config, steps=1: asyncio.run(play(config, steps))
