"""Letting a new activation be called the way the old one was."""

from typing import Any

from torch import Tensor, nn


class CallAdapter(nn.Module):
    """Drops arguments that were meant for the old activation, such as a slope, and can work in place.

    With `in_place=None` each call decides, as in `F.relu(x, inplace=True)`. Saved models name this class, so
    it cannot move.
    """

    def __init__(self, activation: nn.Module, in_place: bool | None) -> None:
        super().__init__()
        self.activation, self.in_place = activation, in_place

    def forward(self, input: Tensor, *args: Any, inplace: bool = False, **kwargs: Any) -> Tensor:
        asked = inplace or (len(args) > 0 and args[-1] is True)
        if asked if self.in_place is None else self.in_place:
            return input.copy_(self.activation(input.clone()))  # The backward pass needs the old values.
        return self.activation(input)

    def extra_repr(self) -> str:
        return f"in_place={self.in_place}"
