import torch


def recursively_convert_to_torch(state):
    if isinstance(state, dict):
        return {key: recursively_convert_to_torch(value) for key, value in state.items()}
    return list(map(recursively_convert_to_torch, state)) if isinstance(state[0], dict) else torch.tensor(state)
