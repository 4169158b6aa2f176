"""Like `ManagerBasedRLEnv`: batched tensors, a global seed, and a reset within the step that ends an episode."""

import threading
from types import SimpleNamespace

import gymnasium
import numpy as np
import torch
from isaaclab.app import running

assert running, "the simulator's modules exist only after the launch"


class Slide(gymnasium.Env):
    """A point starts below 1 and moves by the action. It succeeds at 5, and times out after 3 steps."""

    single_action_space = action_space = observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, cfg):
        self.cfg, self.device, self.extras, self.dones = cfg, cfg.sim.device, {}, {}
        self.termination_manager = SimpleNamespace(active_terms=["time_out", "success"], get_term=self.dones.get)

    def observe(self):
        frame = (10 * self.place).to(torch.uint8).view(-1, 1, 1, 1).expand(-1, 20, 24, 3)
        cameras = {"table_cam": frame / 255 if self.cfg.normalize else frame, "wrist_cam": 255 - frame}
        terms = {"place": self.place.clone(), "steps": torch.full_like(self.place, self.steps)}
        return {"policy": terms | cameras, "subtask_terms": {"grasp": self.place > 0}}

    def reset(self, env_ids=None, *, seed=None, options=None):
        if seed is not None:
            torch.manual_seed(seed)
        self.place, self.steps = torch.rand(self.cfg.scene.num_envs, 1), 0
        return self.observe(), self.extras

    def step(self, action):
        assert threading.current_thread() is threading.main_thread() and action.shape == self.place.shape
        self.place, self.steps = self.place + action.to(self.device), self.steps + 1
        success = self.place[:, 0] >= 5
        self.dones.update(success=success, time_out=torch.full_like(success, self.steps == 3))
        if success.any() or self.steps == 3:
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = self.observe()
            self.reset()
        return self.observe(), action[:, 0], success, self.dones["time_out"], self.extras
