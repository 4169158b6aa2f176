from types import SimpleNamespace


def parse_env_cfg(task_name, device=None, num_envs=None, use_fabric=None, overrides=()):
    sim, scene = SimpleNamespace(device=device or "cpu"), SimpleNamespace(num_envs=num_envs or 4096)
    return SimpleNamespace(sim=sim, scene=scene, compute_final_obs=False, normalize="env.normalize=True" in overrides)
