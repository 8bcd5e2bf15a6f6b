"""Arms that actlab does not build: `original`, and names that only the user's script knows."""

from dataclasses import dataclass
from typing import Any, NoReturn

from actlab.activations.modules import Activation
from actlab.errors import FatalRunError


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise FatalRunError(
        "'original' leaves a model as its author wrote it, so it makes no activation of its own. It works "
        "with --run, --model and actlab.swap(model, make_activation). Here, name an activation, such as gelu."
    )


@dataclass(frozen=True, eq=False, repr=False)
class Unbuilt(Activation):
    """A name with no formula or module behind it."""

    __call__ = _refuse

    @property
    def fingerprint(self) -> str:
        return self.name

    def __reduce__(self) -> Any:
        return "ORIGINAL" if self is ORIGINAL else (unbuilt, (self.name,))


def unbuilt(name: str) -> Unbuilt:
    return Unbuilt(name, _refuse, builtin=True)


ORIGINAL = unbuilt("original")
"""The arm that leaves a model as its author wrote it. `swap` changes nothing for it. Test with `is`."""
