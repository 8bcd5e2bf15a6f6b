"""Which of a script's models get the arm's activation, and when.

A model is swapped when an optimiser gets its parameters or, with no optimiser from `torch.optim`, when it is
called with gradients on. Models with the same class and parameter shapes follow: an EMA, or one that is
loaded again for the test. Any other, such as a teacher, stays as it is.

An activation that adds or resizes parameters cannot wait for the optimiser. It goes in when the parameters
are first listed, and comes out again for as long as the model is called without being trained.
"""

import atexit
import pickle
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from hashlib import sha256
from types import FrameType
from typing import Any

import torch
from torch import nn

from actlab.activations import Activation, ActivationModule, compile_seconds, wait_for_kernels
from actlab.errors import UsageError
from actlab.models.inspect.sites import matching, survey
from actlab.models.inspect.state import unwrapped
from actlab.models.swap import SwapWarning, swap
from actlab.models.swap.result import rows
from actlab.tasks.command.inside.events import Events

_DONE = "_actlab_swapped"
"""An attribute of each module that a swap has covered. Copies and pickles keep it."""
_ABSENT = object()


class Swapper:
    def __init__(self, events: Events, where: dict[str, Any], on_change: Callable[[], None]) -> None:
        self.events, self.where, self._on_change = events, where, on_change
        with torch.random.fork_rng(devices=[]):
            self.activation: Activation = pickle.loads((events.folder / "activation.pickle").read_bytes())
        new = self.activation
        self._is_early = bool(new.learn or new.make_module or new.expansion > 1)
        self._optimised: dict[int, torch.Tensor] = {}
        self._untrained: dict[nn.Module, _Edit] = {}
        """The models that were swapped early, and that nothing has trained yet."""
        self._stack = ExitStack()
        self._stack.enter_context(wait_for_kernels())  # Otherwise rounding would change in mid-run.
        atexit.register(lambda: events.add("compiling", compile_seconds()))

    def on_optimiser(self, roots: list[nn.Module], parameters: list[torch.Tensor]) -> None:
        given = {id(parameter): parameter for parameter in parameters}
        self._optimised |= given
        models = [_core(root) for root in roots if _has_parameters(root)]
        for model in models:
            if any(id(parameter) in given for parameter in model.parameters()):
                self._train(model)
        for model in models:
            self._follow(model, "trained")

    def on_use(self, root: nn.Module, method: str, frame: FrameType) -> bool:
        """Act before a method of a module in `root` runs. Returns whether a repeat would change nothing."""
        is_call, loads = method == "_wrapped_call_impl", method == "load_state_dict"
        if self._follow(model := _core(root), "trained") or not _has_parameters(model):
            pass
        elif is_call:
            if any(map(self._learns, model.parameters())) and (self._optimised or torch.is_grad_enabled()):
                self._train(model)
            else:
                self._leave(model)
        elif self._is_early and method != "train":
            callers = {each.f_code.co_name for each, _ in traceback.walk_stack(frame)}
            if "_call_impl" in callers or ("from_pretrained" in callers and not loads):
                return False
            if edit := self._untrained.get(model):
                self._set(edit, applied=True)
            elif loads:
                self._follow(model, "listed")
            elif method != "_apply":
                learns = any(parameter.requires_grad for parameter in model.parameters())
                idle = self._idle_parts(model, lambda p: p.requires_grad) if learns else []
                self._swap(model, idle, early=True)
                self._record("listed", model, idle)
        if loads and self._is_early:
            _add_missing_state(frame.f_locals["self"], frame.f_locals["state_dict"])
        return not loads

    def _set(self, edit: "_Edit", applied: bool) -> None:
        if edit.is_applied != applied:
            edit.set(applied)
            self._on_change()

    def _learns(self, parameter: torch.Tensor) -> bool:
        return parameter.requires_grad and (id(parameter) in self._optimised or not self._optimised)

    def _train(self, model: nn.Module) -> None:
        idle = self._idle_parts(model, self._learns)
        self._swap(model, idle)
        self._record("trained", model, idle)
        for name, part in model.named_children():  # The script may keep a copy of one part alone.
            if name not in idle and _has_parameters(part) and any(True for _ in part.children()):
                self._record("trained", _core(part), [])

    def _idle_parts(self, model: nn.Module, learns: Callable[[torch.Tensor], bool]) -> list[str]:
        """The model's children that are neither trained nor copies of one that is, as an inner teacher."""
        parts = {name: part for name, part in model.named_children() if _has_parameters(part)}
        shapes = {name: self._structure(_core(part)) for name, part in parts.items()}
        trained = {shapes[name] for name, part in parts.items() if any(map(learns, part.parameters()))}
        return [name for name in parts if shapes[name] not in trained]

    def _record(self, kind: str, model: nn.Module, idle: list[str]) -> None:
        """Through the events, since another process may load the model for its test."""
        if (entry := [self._structure(model), idle]) not in self.events.read(kind):
            self.events.add(kind, entry)

    def _follow(self, model: nn.Module, kind: str) -> bool:
        """Swap a model that has the structure of one recorded under `kind`."""
        idle = dict(self.events.read(kind)).get(self._structure(model))
        if idle is not None:
            self._swap(model, idle, early=kind == "listed")
        return idle is not None

    def _leave(self, model: nn.Module) -> None:
        if edit := self._untrained.get(model):
            if self.activation.expansion == 1:
                self._set(edit, applied=False)
            elif self._optimised:
                raise UsageError(
                    f"{self.activation.name} has resized {type(model).__name__}, which the script does not "
                    "train. Pass the script {arm} in the command, and let it choose the activation."
                )
        if self.events.read("trained") and survey(model).hidden:
            self.events.add("note", f"A {type(model).__name__} that is not trained keeps its activations.")

    def _structure(self, model: nn.Module) -> str:
        """A hash of the class and the parameters' names and shapes, which a swap does not change."""
        ours = {id(p) for m in model.modules() if isinstance(m, ActivationModule) for p in m.parameters()}
        has_shapes = self.activation.expansion == 1
        parameters = [
            (name, tuple(p.shape) if has_shapes and not nn.parameter.is_lazy(p) else None)
            for name, p in model.named_parameters(remove_duplicate=False)
            if id(p) not in ours
        ]
        return sha256(repr((type(model).__name__, parameters)).encode()).hexdigest()[:16]

    def _swap(self, model: nn.Module, idle: list[str], early: bool = False) -> None:
        """Swap what no earlier swap has covered, apart from the `idle` children."""
        if not early and (edit := self._untrained.pop(model, None)):
            self._set(edit, applied=True)
            if edit.report:
                self.events.add("swapped", edit.report)
        parts = (part for name, part in model.named_children() if name not in idle)
        fresh = {m for m in (model, *(m for part in parts for m in part.modules())) if _DONE not in vars(m)}
        if not fresh:
            return
        with self.events.delay(), torch.inference_mode(False):
            edit = _Edit(model)
            report = self._swap_owned(model, fresh)
            edit.finish(report)
        for module in (*fresh, *(m for m in model.modules() if m not in edit.modules)):
            vars(module)[_DONE] = True
        if early:
            self._untrained.setdefault(model, edit)
            self._on_change()
        elif report:
            self.events.add("swapped", report)

    def _swap_owned(self, model: nn.Module, owners: set[nn.Module]) -> str:
        """Swap the sites that these modules own, and say which."""
        kind, where = type(model).__name__, dict(self.where)
        found = survey(model, calls=True)
        try:
            names = [site.name for site in found.sites] + [each.name for each in found.loose]
            exclude = [site.name for site in found.sites if site.owner not in owners]
            if "exclude" in where and found.sites:
                exclude += matching([str(where["exclude"])], names)
            include = str(where["include"]) if "include" in where else None
            with warnings.catch_warnings(action="ignore", category=SwapWarning):
                alternate = bool(where.get("alternate"))
                result = swap(model, self.activation, include=include, exclude=exclude, alternate=alternate)
        except UsageError as error:
            if not str(error).startswith(("Nothing to swap", "No activation site")) and found.sites:
                raise
            self.events.add("not swapped", f"{kind}: {error}")
            return ""
        lines = [f"{kind}: changed to {result.activation}:", *rows(result.swapped)]
        lines += ["Not changed:", *rows(result.skipped)] if result.skipped else []
        # The other warnings are about the optimiser and about loading, which are seen to here.
        lines += [text for text in result.warnings if text.startswith(("Squares", "No call", "The weights"))]
        return "\n".join(lines)


class _Edit:
    """What a swap changed in the classes, attributes and children of a model's modules."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = {m: (type(m), dict(vars(m)), dict(m._modules)) for m in model.modules()}
        self.classes: list[tuple[nn.Module, type, type]] = []
        self.entries: list[tuple[dict[str, Any], str, Any, Any]] = []
        self.report, self.is_applied = "", True

    def finish(self, report: str) -> None:
        self.report = report
        for module, (kind, *copies) in self.modules.items():
            self.classes += [(module, kind, type(module))] * (type(module) is not kind)
            for now, old in zip((vars(module), module._modules), copies, strict=True):
                pairs = ((key, old.get(key, _ABSENT), now.get(key, _ABSENT)) for key in old | now)
                self.entries += [(now, *each) for each in pairs if each[1] is not each[2]]

    def set(self, applied: bool) -> None:
        self.is_applied = applied
        for module, *kinds in self.classes:
            object.__setattr__(module, "__class__", kinds[applied])
        for holder, key, *values in self.entries:
            holder.pop(key, None) if values[applied] is _ABSENT else holder.update({key: values[applied]})


def _core(module: nn.Module) -> nn.Module:
    """The model inside wrappers that add no parameter or activation: DDP, an EMA, many LightningModules."""
    while True:
        module = unwrapped(module)
        parts = [part for part in module.children() if _has_parameters(part)]
        if len(parts) != 1 or any(True for _ in module.parameters(recurse=False)):
            return module
        inner = set(parts[0].modules())
        if any(site.owner not in inner for site in survey(module, calls=True).hidden):
            return module
        module = parts[0]


def _has_parameters(module: nn.Module) -> bool:
    return any(True for _ in module.parameters())


def _add_missing_state(module: nn.Module, state: Any) -> None:
    """Weights that were saved without the new activations leave those at their starting values."""
    for name, part in module.named_modules():
        if isinstance(part, ActivationModule) and isinstance(state, dict):
            state.update({k: v for k, v in part.state_dict(prefix=f"{name}.").items() if k not in state})
