"""`Activation`, and the modules that it makes."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from actlab.activations import constants
from actlab.activations.definition import Definition, Formula
from actlab.activations.dispatch import apply
from actlab.activations.fingerprint import fingerprint
from actlab.activations.instances import ModuleByValue, instantiate
from actlab.errors import UsageError


@dataclass(frozen=True, eq=False, repr=False)
class Activation(Definition):
    """A definition that makes a new module when called: the `make_activation` of a user's trainer."""

    def __call__(
        self, dim: int = -1, *, inplace: bool = False, channels: int | None = None
    ) -> "ActivationModule":
        self.require_ungated()
        if self.make_module:
            return UserModule(self, dim, inplace, channels)
        kind = CLASSES[self.base_name] if self.builtin else ActivationModule
        module = kind.__new__(kind)  # A built-in class's own constructor would drop the constants.
        ActivationModule.__init__(module, self, dim, inplace, channels)
        return module

    @property
    def fingerprint(self) -> str:
        """Changes when the code, a helper or a constant does."""
        return fingerprint(self)

    @property
    def base_name(self) -> str:
        """The name without the constants that were set."""
        return self.name.removesuffix(constants.suffix(self.overrides))

    @property
    def constants(self) -> dict[str, Any]:
        """The constants that can be set, with their present values."""
        return constants.constants_of(self)

    def with_constants(self, **values: Any) -> "Activation":
        """The same activation with other constants, named as in `leaky_relu2:slope=0.1`."""
        if not values:
            return self
        values = constants.checked(self, values)
        overrides = {**self.overrides, **values}
        variant = replace(self, name=self.base_name + constants.suffix(overrides), overrides=overrides)
        if self.make_module:
            return replace(variant, make_module=partial(self.make_module, **values))
        return replace(variant, formula=partial(self.formula, **values))

    @property
    def ungated(self) -> "Activation":
        """What a gated unit applies to its gate, as `silu` for `swiglu`. Any other activation is its own."""
        if not self.gated:
            return self
        return BUILTIN[_GATES[self.base_name]].with_constants(**self.overrides)

    def require_ungated(self) -> None:
        """Refuse a gated unit, in a place that has one input and no gate."""
        if self.gated:
            other = (
                "" if self.activates_up else f" Elsewhere use {self.ungated.name!r}, its gate's activation."
            )
            raise UsageError(
                f"{self.name!r} is a gated unit, of two projections, and there is no gate here. "
                f"It works in actlab.FeedForward and with --task text.{other}"
            )

    def __repr__(self) -> str:
        return f"Activation({self.name!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Activation":
        return self


class ActivationModule(nn.Module):
    """Any activation as a module.

    `dim` is the channel dimension: where a concat activation joins its halves. `inplace` is accepted because
    model builders pass it; the input is never overwritten. Given `channels`, the width of its input, a
    per-channel activation learns values for each; without it they are shared, as in `nn.PReLU`.
    """

    def __init__(
        self, activation: Activation, dim: int = -1, inplace: bool = False, channels: int | None = None
    ) -> None:
        super().__init__()
        if isinstance(dim, Tensor) or isinstance(inplace, Tensor):
            raise UsageError("This makes a module; call the module on your tensor.")
        if isinstance(dim, bool) or not isinstance(dim, int):
            raise UsageError(f"dim must be an integer, not {dim!r}. Pass inplace by keyword.")
        if not isinstance(inplace, bool | None):
            raise UsageError(
                f"inplace must be True or False, not {inplace!r}. "
                "Pass constants, channels and dim by keyword."
            )
        if channels is not None and channels < 1:
            raise UsageError(f"channels must be at least 1, not {channels}.")
        self.activation, self.dim, self.inplace = activation, dim, inplace
        size = channels if channels and activation.per_channel else 1
        for name, start in activation.learn.items():
            self.register_parameter(name, nn.Parameter(torch.full((size,), start)))

    def reset_parameters(self) -> None:
        """Put the learnable parameters back to their starting values, in place."""
        for name, start in self.activation.learn.items():
            nn.init.constant_(getattr(self, name), start)

    def forward(self, x: Tensor) -> Tensor:
        activation = self.activation
        if activation.learn:
            return apply(activation, x, self.dim, [getattr(self, name) for name in activation.learn])
        return apply(activation, x, self.dim)

    def extra_repr(self) -> str:
        name = [self.activation.name] if type(self) is ActivationModule else []
        uses_dim = self.activation.expansion == 2 or self.activation.per_channel
        return ", ".join(name + ([f"dim={self.dim}"] if uses_dim else []))


class UserModule(ActivationModule):
    """One site's own instance of a user's module class, in `module`, given its input as it expects it."""

    def __init__(self, activation: Activation, dim: int, inplace: bool, channels: int | None) -> None:
        super().__init__(activation, dim, inplace, channels)
        self.channels = channels
        self.module = instantiate(activation, channels)

    def reset_parameters(self) -> None:
        """Take the parameters and buffers of a new instance, in place."""
        self.module.load_state_dict(instantiate(self.activation, self.channels).state_dict())

    def forward(self, x: Tensor) -> Tensor:
        # Half-precision input meets fp32 parameters outside autocast too, and few modules allow for that.
        weight, layout = next(self.module.parameters(), None), self.activation.layout
        given = x if weight is None else x.to(weight.dtype)
        y = layout.apply(self.module, given, self.dim) if layout else self.module(given)
        return y.to(x.dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_modules": {"module": ModuleByValue(self.module)}}

    def __copy__(self) -> "UserModule":
        twin = object.__new__(UserModule)
        vars(twin).update(vars(self), _modules=copy.copy(self._modules))
        return twin


def reset_activations(network: nn.Module, seed: int) -> None:
    """Reset each activation module in `network`. A user's that starts at random then follows `seed`.

    Call this after initialising the other layers, since a user's module may hold layers of the same kinds.
    """
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        for module in network.modules():
            if isinstance(module, ActivationModule):
                module.reset_parameters()


BUILTIN: dict[str, Activation] = {}
"""The built-in activations by name. `formulas.py` fills this, by defining its classes."""
CLASSES: dict[str, type[ActivationModule]] = {}
_GATES: dict[str, str] = {}


class Builtin(ActivationModule):
    """The base of each entry in `formulas.py`. The class's keywords are fields of its `Definition`."""

    formula: ClassVar[Formula]
    _activation: ClassVar[Activation]

    def __init_subclass__(cls, name: str = "", **traits: Any) -> None:
        super().__init_subclass__()
        if name:
            traits |= {"builtin": True, "takes_dim": "dim" in constants.arguments(cls.formula)}
            summary = (cls.__doc__ or "").partition("\n")[0]
            BUILTIN[name] = cls._activation = Activation(name, cls.formula, description=summary, **traits)
            CLASSES[name] = cls

    def __init__(
        self, inplace: bool = False, *, dim: int = -1, channels: int | None = None, **constants: Any
    ) -> None:
        super().__init__(self._activation.with_constants(**constants), dim, inplace, channels)


class Concat(Builtin):
    """The base of an entry that applies its formula to `cat([x, -x], dim)`."""

    def __init_subclass__(cls, **traits: Any) -> None:
        super().__init_subclass__(expansion=2, **traits)

    def __init__(
        self, dim: int = -1, inplace: bool = False, *, channels: int | None = None, **constants: Any
    ) -> None:
        super().__init__(inplace, dim=dim, channels=channels, **constants)


def gated_unit(name: str, gate: type[Builtin], description: str, activates_up: bool = False) -> None:
    """An entry for `gate(W x) * (V x)`. It has no module of its own: `FeedForward` builds it."""
    _GATES[name] = gate._activation.name
    BUILTIN[name] = replace(
        gate._activation, name=name, description=description, gated=True, activates_up=activates_up
    )


def __getattr__(name: str) -> Callable[..., ActivationModule]:
    """Saved models look for the built-in classes here."""
    for kind in CLASSES.values():
        if kind.__name__ == name:
            return kind
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


@nn.modules.module.register_module_module_registration_hook
def _keep_in_decoder_layer(owner: nn.Module, name: str, module: nn.Module | None) -> None:
    """A decoder layer that is copied or loaded looks for its activation in `vars` alone, else uses ReLU."""
    if isinstance(owner, nn.TransformerDecoderLayer) and name == "activation":
        vars(owner).pop(name, None)
        if isinstance(module, ActivationModule):
            vars(owner)[name] = module
