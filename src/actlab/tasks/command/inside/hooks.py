"""Sees a script build, load, call and optimise its modules.

`sys.monitoring` watches PyTorch's own methods, so that nothing is patched for `torch.compile` to trace. It
is silent while one of its callbacks runs, so what those do to a model is not seen in turn.
"""

import inspect
import sys
import traceback
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from actlab.common.imports import never_compile
from actlab.errors import UsageError
from actlab.tasks.command.inside.events import Events

_CREATION = ("__init__", "__setstate__")
_USES = ("_wrapped_call_impl", "named_parameters", "state_dict", "load_state_dict", "train", "_apply")


class ModelHooks:
    def __init__(self, events: Events, where: dict[str, Any] | None) -> None:
        """`where` holds the options for `swap`, or is None if nothing is to be swapped."""
        self.events, self.where = events, where
        self._modules = WeakValueDictionary[int, nn.Module]()
        self._settled: dict[int, set[tuple[str, bool]]] = {}
        """For each module, the uses that change nothing now: the method, and whether gradients are on."""
        self._swapper: Any = None
        self._has_optimiser = self._has_activation_run = False

    def install(self) -> None:
        monitoring, events = sys.monitoring, sys.monitoring.events
        tool = next(tool for tool in (4, 3, 5, 2) if monitoring.get_tool(tool) is None)
        monitoring.use_tool_id(tool, "actlab models")
        never_compile(ModelHooks._on_use, ModelHooks._on_return, ModelHooks._guarded)
        monitoring.register_callback(tool, events.PY_START, self._on_use)
        monitoring.register_callback(tool, events.PY_RETURN, self._on_return)
        set_up = Optimizer.__init__, Optimizer.add_param_group, Optimizer.load_state_dict
        learning = torch.autograd.backward, torch.autograd.grad, Optimizer._optimizer_step_code
        for function in (*set_up, *learning, torch.compile):
            monitoring.set_local_events(tool, _code(function), events.PY_RETURN)
        for name in (*_CREATION, *_USES) if self.where is not None else ():
            monitoring.set_local_events(tool, _code(getattr(nn.Module, name)), events.PY_START)

    def _on_use(self, code: CodeType, offset: int) -> None:
        frame, method = sys._getframe(1), code.co_name
        module: nn.Module = frame.f_locals["self"]
        if method in _CREATION:
            self._modules[id(module)], self._settled[id(module)] = module, set()
            return
        if not self._has_activation_run and method == "_wrapped_call_impl" and _is_ours(module):
            self._has_activation_run = True
            self.events.add("activation used")
        use, settled = (method, torch.is_grad_enabled()), self._settled.get(id(module))
        if settled is None or use in settled or self._modules.get(id(module)) is not module:
            return
        if module._parameters or module._modules:  # Not a loss, say, that each step makes anew.
            self._guarded(self._use, module, use, frame)

    def _on_return(self, code: CodeType, offset: int, returned: object) -> object:
        frame = sys._getframe(1)
        if code.co_name in ("backward", "grad", "_optimizer_step_code"):
            self.events.add("learning")
            return sys.monitoring.DISABLE
        if code.co_name == "compile":  # Compiled code may call the activation unseen.
            self.events.add("activation used")
            return sys.monitoring.DISABLE
        if code.co_name == "load_state_dict":
            self._guarded(self._refuse_resuming, frame.f_locals["self"])
        elif all(
            each.f_code is not _code(Optimizer.__init__) for each, _ in traceback.walk_stack(frame.f_back)
        ):
            groups = frame.f_locals["self"].param_groups
            self._guarded(self._optimise, [parameter for group in groups for parameter in group["params"]])
        return None

    def _refuse_resuming(self, optimiser: Optimizer) -> None:
        states = (each for each in optimiser.state.values() if each and isinstance(each, dict))
        if any(each.get("step", 1) for each in states) and not self.events.read("learning"):
            message = "The script resumes an earlier training: it loads an optimiser's state before any step."
            if self.where is not None:
                raise UsageError(f"{message} Move the checkpoint away, or turn resuming off.")
            self.events.add("note", message)

    def _guarded(self, function: Any, *arguments: Any) -> None:
        """Call it outside any `torch.compile`. A failure must not pass for the script's own."""
        frames = torch._C._dynamo.eval_frame
        compiler = frames.set_eval_frame(None)
        try:
            function(*arguments)
        except UsageError as error:
            self.events.fail(str(error))
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            self.events.fail(
                f"actlab failed inside {sys.executable}, with torch {torch.__version__}: {error!r}. "
                "Use the Python that actlab is installed in, or pass the script {arm} in the command."
            )
        finally:
            frames.set_eval_frame(compiler)

    def _load_swapper(self) -> Any:
        if self._swapper is None:
            with self.events.delay():
                from actlab.tasks.command.inside.swapper import Swapper

                self._swapper = Swapper(self.events, self.where or {}, self._unsettle)
        return self._swapper

    def _roots(self) -> list[nn.Module]:
        """The modules that are part of no other. One whose constructor is running is not yet a whole."""
        unfinished = {id(each) for each in _under_construction(sys._getframe())}
        modules = [m for m in self._modules.values() if id(m) not in unfinished and "_modules" in vars(m)]
        children = {id(child) for module in modules for child in module._modules.values()}
        return [module for module in modules if id(module) not in children]

    def _use(self, module: nn.Module, use: tuple[str, bool], frame: FrameType) -> None:
        # PyTorch's wrappers, such as DDP, take in a finished model.
        if any(not type(each).__module__.startswith("torch.") for each in _under_construction(frame)):
            return
        for root in self._roots():
            holds_it = any(part is module for part in root.modules())
            if holds_it and self._load_swapper().on_use(root, use[0], frame):
                for part in root.modules():
                    self._settled.get(id(part), set()).add(use)

    def _optimise(self, parameters: list[torch.Tensor]) -> None:
        if not self._has_optimiser:
            self._has_optimiser = True
            observed: dict[str, float] = {"torch_seed": torch.initial_seed()}
            with suppress(Exception):  # Lazy, sharded and meta parameters have no values to sum.
                observed["first_input"] = sum(float(p.detach().abs().sum()) for p in parameters[:8])
            self.events.add("optimiser", observed)
        if self.where is not None:
            self._load_swapper().on_optimiser(self._roots(), parameters)
            self._unsettle()

    def _unsettle(self) -> None:
        for uses in self._settled.values():
            uses.clear()


def _is_ours(module: nn.Module) -> bool:
    return type(module).__module__.startswith("actlab.activations.")


def _code(function: Any) -> CodeType:
    return inspect.unwrap(function).__code__  # type: ignore[no-any-return]


def _under_construction(frame: FrameType | None) -> list[nn.Module]:
    found = []
    while frame:
        code = frame.f_code
        if code.co_name in _CREATION and code.co_argcount:
            this = frame.f_locals.get(code.co_varnames[0])
            found += [this] if isinstance(this, nn.Module) else []
        frame = frame.f_back
    return found
