"""RL for simulators and robots: batched environments, action policies, and their collector and learner."""
