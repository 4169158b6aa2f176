"""`BaseParameters`: a model's own parameters, which full weights replace for a pass, or for good."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from sapwood.engine.model.fingerprint import first_values
from sapwood.engine.model.weights import Weights


class BaseParameters:
    def __init__(self, module: nn.Module) -> None:
        self.tensors: dict[str, Tensor] = dict(module.named_parameters())
        self.first_values = {name: first_values(x).clone() for name, x in self.tensors.items()}
        """They outlast the parameters, for the model's fingerprint."""
        self.successor: Weights | None = None
        """The full weights that have replaced these for good, if any have."""
        names = {id(x): name for name, x in self.tensors.items()}
        self._places: dict[str, list[tuple[nn.Module, str]]] = {name: [] for name in self.tensors}
        for owner in module.modules():
            for attribute, parameter in owner.named_parameters(recurse=False):
                self._places[names[id(parameter)]].append((owner, attribute))  # a tied embedding has two

    def replace(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            for module, attribute in self._places[name]:
                module._parameters[attribute] = tensor.to(self.tensors[name].dtype)  # type: ignore[assignment]

    def restore(self, names: Iterable[str]) -> None:
        self.replace({name: self.tensors[name] for name in names})

    def release(self, successor: Weights, device: torch.device) -> None:
        """Frees their memory. Each keeps its shape and dtype, as a single NaN on `device`."""
        self.successor = successor
        for tensor in self.tensors.values():
            tensor.data = torch.full((), torch.nan, dtype=tensor.dtype, device=device).expand(tensor.shape)

    def forget(self) -> None:
        """For when FSDP has put its own parameters in the module."""
        self.tensors, self._places = {}, {}
