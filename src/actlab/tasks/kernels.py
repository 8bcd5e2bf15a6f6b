"""Whether an engine's step on a CPU may run its C++ kernels in place of the network's own forward pass."""

from collections.abc import Callable, Hashable, Iterable

import torch
from torch import nn

from actlab.activations.fused import can_compile
from actlab.kernels.launch import warn_once
from actlab.kernels.library import Library, load_all


class CpuKernels:
    """They need Linux and a C++ compiler. If one fails to build, all are given up, with a warning."""

    def __init__(self, wanted: bool) -> None:
        self.usable = wanted and can_compile(torch.empty(0, dtype=torch.float32, device="cpu"))
        self._loaded: set[Hashable] = set()

    def load(self, key: Hashable, libraries: Callable[[], Iterable[Library]]) -> bool:
        """Whether they are usable. The libraries are loaded once for each `key`."""
        if self.usable and key not in self._loaded:
            try:
                load_all(libraries())
                self._loaded.add(key)
            except (RuntimeError, OSError) as error:
                warn_once(f"training with plain PyTorch, because a kernel failed ({error}).")
                self.usable = False
        return self.usable


def has_hooks(model: nn.Module) -> bool:
    """Whether something, such as `watch`, needs each module to be called."""
    return any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
