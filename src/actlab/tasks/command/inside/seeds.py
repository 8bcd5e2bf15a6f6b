"""Makes the run's seed take effect in a script that sets none, or that fixes its own.

The first seed that the script gives a global generator becomes the run's. Later ones move by as much, so
those that were equal stay equal, and those of ranks or epochs stay apart. A generator of the script's own is
how a split is fixed, and is left alone unless it shuffles batches or draws weights.
"""

import os
import re
import sys
import time
from collections.abc import Callable
from functools import wraps
from types import FrameType, ModuleType
from typing import Any

from actlab.common.imports import after_import
from actlab.tasks.command.inside.events import Events

_WRAPPERS = (__name__, "torch._compile", "torch._dynamo.eval_frame")
_RANK_WAIT_SECONDS = 30


class SeedControl:
    def __init__(self, events: Events, seed: int) -> None:
        self.events, self.seed = events, seed
        self._first: int | None = None
        self._moved: list[tuple[object, int]] = []
        """The script's own generators that were given a new seed, with that seed."""

    def install(self, replace: bool) -> None:
        """Seed each library as it is imported. With `replace`, also change the seeds that the script sets."""

        def control(owner: Any, *others: tuple[Any, str], name: str = "seed") -> None:
            getattr(owner, name)(self._own_seed())
            for each, attribute in ((owner, name), *others) if replace else ():
                replacing = self._replacing(getattr(each, attribute))
                replacing.__module__, replacing.__qualname__ = each.__name__, attribute  # For pickle.
                setattr(each, attribute, replacing)

        def control_torch(torch: ModuleType) -> None:
            owners = torch.random, torch.cuda, torch.mps
            others = [*((each, "manual_seed") for each in owners), (torch.cuda, "manual_seed_all")]
            control(torch, *others, name="manual_seed")
            if replace:
                for kind in (torch.utils.data.DataLoader, torch.utils.data.RandomSampler):
                    kind.__init__ = self._reseeding(kind.__init__)
                for name in (name for name in torch.nn.init.__all__ if name.endswith("_")):
                    setattr(torch.nn.init, name, self._reseeding(getattr(torch.nn.init, name)))

        after_import("random", control)
        after_import("numpy.random", control)
        after_import("torch", control_torch)

    def _own_seed(self) -> int:
        """Processes that the script leaves unseeded must not all draw the same numbers."""
        process = sys.modules.get("multiprocessing.process")
        numbers = re.findall(r"\d+", process.current_process().name) if process else []
        if not numbers and "--multiprocessing-fork" in sys.orig_argv:  # It does not know its name yet.
            numbers = [os.getpid()]
        return (self.seed + 1_000_033 * (_rank() + sum(map(int, numbers)))) % 2**32

    def moved(self, seed: int) -> int:
        if self._first is None:
            deadline = time.monotonic() + _RANK_WAIT_SECONDS * bool(_rank())
            while not self.events.read("first seed") and time.monotonic() < deadline:
                time.sleep(0.02)
            if not self.events.read("first seed"):
                self.events.add("first seed", seed)
                self.events.add(
                    "note",
                    "The script fixes its seed, so each run's takes its place. A split that is drawn from "
                    "that seed changes with it; one with a generator or random_state of its own does not.",
                )
            self._first = self.events.read("first seed")[0]
        return seed if self.seed == self._first else (seed - self._first + self.seed) % 2**32

    def _replacing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def change(value: Any) -> Any:
            is_whole_number = hasattr(value, "__index__") and not getattr(value, "ndim", 0)
            return self.moved(int(value)) if is_whole_number else value

        @wraps(function)
        def seed(*arguments: Any, **keywords: Any) -> Any:
            if _is_the_scripts_call():
                arguments = (*map(change, arguments[:1]), *arguments[1:])
                keywords = {key: change(v) if key in ("seed", "a") else v for key, v in keywords.items()}
            return function(*arguments, **keywords)

        return seed

    def _reseeding(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            generator = keywords.get("generator")
            if generator is not None and _is_the_scripts_call(
                ("accelerate", "lightning", "pytorch_lightning")
            ):
                torch, old = sys.modules["torch"], generator.initial_seed()
                is_fixed = generator is not torch.default_generator and old < 2**32
                if is_fixed and (generator, old) not in self._moved and (new := self.moved(old)) != old:
                    self._moved.append((generator.manual_seed(new), new))
            return function(*arguments, **keywords)

        return call


def _rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if getattr(distributed, "is_initialized", bool)() and "LOCAL_RANK" not in os.environ:
        return distributed.get_rank()  # type: ignore[no-any-return, union-attr]
    return max(int(os.environ.get("LOCAL_RANK") or 0), 0)


def _is_the_scripts_call(libraries: tuple[str, ...] = ()) -> bool:
    """PyTorch and a DataLoader's workers set seeds that they have drawn, which follow the run's already."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") in _WRAPPERS:
        frame = frame.f_back
    package = str(frame and frame.f_globals.get("__name__")).partition(".")[0]
    worker = getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None)
    return package not in ("torch", "actlab", *libraries) and worker is None
