"""An engine that can run C++ kernels on a CPU, in place of its network's own forward pass."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from actlab.activations.fused import can_compile
from actlab.kernels.launch import warn_once
from actlab.kernels.library import Library, load_all
from actlab.tasks.engine import Engine, Step

_HOOKS = "_forward_hooks", "_forward_pre_hooks"


class KernelEngine(Engine):
    """The kernels need Linux and a C++ compiler. If one fails to build, all are given up, with a warning."""

    def __init__(self, device: str, dtype: torch.dtype, kernels: bool) -> None:
        super().__init__(device, dtype)
        kernels &= device == "cpu" and torch.get_default_dtype() == torch.float32
        self.kernels = kernels and can_compile(torch.empty(0, dtype=dtype, device=device))
        self._loaded: set[Hashable] = set()

    def kernels_ready(self, key: Hashable, libraries: Callable[[], Iterable[Library]]) -> bool:
        """Whether this forward pass may use them. The libraries are loaded once for each `key`."""
        if self.kernels and key not in self._loaded:
            try:
                load_all(libraries())
                self._loaded.add(key)
                self.optimiser.cpu_kernels = True
            except (RuntimeError, OSError) as error:
                warn_once(f"training with plain PyTorch, because a kernel failed ({error}).")
                self.give_up_kernels()
        return self.kernels and not _has_hooks(self.network)

    def give_up_kernels(self) -> None:
        self.kernels = self.optimiser.cpu_kernels = False

    def step(self, step: Step) -> Tensor:
        """Hooks, such as those of `watch`, are shown a step through the modules, which is then undone.

        So a replay keeps to the run that it is to explain: one that diverges magnifies any rounding error.
        """
        if not (self.kernels and _has_hooks(self.network)):
            return super().step(step)
        state = [*self.network.parameters(), *self.network.buffers(), *self.optimiser.state()]
        before = [tensor.detach().clone() for tensor in state]
        with torch.random.fork_rng(devices=[]):
            super().step(step)
        for tensor, value in zip(state, before, strict=True):
            tensor.detach().copy_(value)
        with _without_hooks(self.network):
            return super().step(step)


def _has_hooks(model: nn.Module) -> bool:
    return any(getattr(module, kind) for module in model.modules() for kind in _HOOKS)


@contextmanager
def _without_hooks(model: nn.Module) -> Iterator[None]:
    taken = [(hooks := getattr(module, kind), dict(hooks)) for module in model.modules() for kind in _HOOKS]
    for hooks, _ in taken:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, entries in taken:
            hooks.update(entries)
