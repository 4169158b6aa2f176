"""A stand-in for Isaac Lab 3.0's tasks, which are registered by name and imported when they are made."""

import gymnasium

gymnasium.register("Isaac-Slide", "isaaclab_tasks.slide:Slide", disable_env_checker=True)
