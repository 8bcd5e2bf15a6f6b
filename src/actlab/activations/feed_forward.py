"""The feed-forward block of a transformer."""

from torch import Tensor, nn

from actlab.activations.definition import Activation
from actlab.activations.registry import resolve
from actlab.errors import UsageError


class FeedForward(nn.Module):
    """`down(activation(up(x)))`, or with `gated=True`, `down(activation(gate(x)) * up(x))`.

    `hidden` is the width that `down` reads, by default four times `width`. The layer that feeds a concat
    activation is half as wide.
    """

    def __init__(
        self,
        width: int,
        hidden: int | None = None,
        activation: str | Activation = "relu2",
        *,
        gated: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__()
        make = resolve(activation)
        hidden = 4 * width if hidden is None else hidden
        if hidden % make.expansion:
            raise UsageError(f"{make.name} doubles its input, so hidden must be even, not {hidden}.")
        narrow = hidden // make.expansion
        self.gate = nn.Linear(width, narrow, bias) if gated else None
        self.up = nn.Linear(width, hidden if gated else narrow, bias)
        self.activation: nn.Module = make(channels=narrow)
        self.down = nn.Linear(hidden, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))
