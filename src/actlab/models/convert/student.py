"""The new version of one block, in coordinates that make it quick to train.

Its inputs are whitened, and its outputs lie along the eigenvectors of their Fisher matrix. Those are the two
factors of K-FAC (arXiv 1503.05671), measured once, so a plain Adam step is close to a second-order one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from actlab.models.convert.blocks import Block, assign, matrix, training_dtype
from actlab.models.inspect.layers import width_of

_INPUT_DAMPING, _FISHER_DAMPING = 2, 0.3
_FIRST_ZEROS = 0.8
_PENALTY_WIDTH = 0.625
_TUNED_WIDTH = 768


class Student(nn.Module):
    """Holds fp32 weights of its own. The block is untouched until `write_back`."""

    input_mean: Tensor
    whiten: Tensor
    """Shaped (inputs, inputs)."""
    hidden_mean: Tensor
    output_mean: Tensor
    to_basis: Tensor
    """Shaped (outputs, outputs), as is its inverse, `from_basis`."""
    from_basis: Tensor
    importance: Tensor
    """What a unit of squared error along each axis of the basis adds to the model's loss."""
    usual_size: Tensor
    """The median over tokens of the output's squared norm, weighted by `importance`."""

    def __init__(self, block: Block, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.block, self.activate, self.dtype = block, activation, training_dtype(block.down)
        (inputs, units), outputs = matrix(block.inputs[0]).shape, width_of(block.down)
        self.ups = nn.ParameterList(torch.zeros(inputs, units) for _ in block.inputs)
        self.up_biases = nn.ParameterList(torch.zeros(units) for _ in block.inputs)
        self.down = nn.Parameter(torch.zeros(units, outputs))
        self.down_bias = nn.Parameter(torch.zeros(outputs))
        for bias, layer in zip([*self.up_biases, self.down_bias], block.layers, strict=True):
            bias.requires_grad_(layer.bias is not None)
        shapes = {
            "input_mean": (inputs,),
            "whiten": (inputs, inputs),
            "hidden_mean": (units,),
            "output_mean": (outputs,),
            "to_basis": (outputs, outputs),
            "from_basis": (outputs, outputs),
            "importance": (outputs,),
            "usual_size": (),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))
        self.to(block.down.weight.device)

    def encode_input(self, x: Tensor) -> Tensor:
        return self._product(x - self.input_mean, self.whiten)

    def encode_output(self, y: Tensor) -> Tensor:
        return self._product(y - self.output_mean, self.to_basis)

    def decode_output(self, y: Tensor) -> Tensor:
        return self._product(y, self.from_basis) + self.output_mean

    def up(self, index: int, x: Tensor) -> Tensor:
        return self._product(x, self.ups[index], self.up_biases[index])

    def project(self, hidden: Tensor) -> Tensor:
        return self._product(hidden - self.hidden_mean.to(self.dtype), self.down, self.down_bias)

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        bias = None if bias is None else bias.to(self.dtype)
        return nn.functional.linear(x.to(self.dtype), weight.to(self.dtype).T, bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """From encoded inputs (tokens, inputs): the encoded outputs, and the activation's inputs."""
        z = self.up(0, x)
        hidden = self.activate(z)
        return self.project(hidden * self.up(1, x) if len(self.ups) > 1 else hidden), z

    def error(self, output: Tensor, target: Tensor) -> Tensor:
        """An estimate of the loss that the difference causes. Huge targets count by their relative error."""
        output, target = output.float(), target.float()
        weights = _token_weights(target.square() @ self.importance, self.usual_size)
        return ((output - target).square() @ self.importance * weights).mean()

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Each parameter, with the size to which its learning rate is proportional."""
        sizes = [(up, len(up) ** -0.5) for up in self.ups] + [(bias, 0.3) for bias in self.up_biases]
        sizes += [(self.down, 3 * float(self.down.detach().abs().mean())), (self.down_bias, 0.05)]
        width = (_TUNED_WIDTH / len(self.whiten)) ** 0.5  # A wider block needs smaller steps.
        return [{"params": [each], "size": size * width} for each, size in sizes if each.requires_grad]

    @torch.no_grad()
    def start(self, x: Tensor, y: Tensor, gradients: Tensor, zeros: float) -> None:
        """Choose the coordinates and the first weights, from the old block's inputs and outputs.

        The second moment of `gradients` is the Fisher matrix at the output. All are shaped (tokens, width).
        """
        block, x, y = self.block, x.float(), y.float()
        size = (y - y.median(0).values).square().sum(1)
        weights = _token_weights(size, size.median())[:, None]
        weights /= weights.sum()

        def mean(values: Tensor) -> Tensor:
            return (weights.T @ values)[0]

        def spread(values: Tensor) -> Tensor:
            variance = mean(values.square())
            return (variance + 0.01 * variance.mean() + 1e-20).sqrt()

        if all(layer.bias is not None for layer in block.inputs):
            self.input_mean = mean(x)
        centred = x - self.input_mean
        variances, axes = _eigen(centred * weights.sqrt())
        damping = _INPUT_DAMPING * variances.median() + variances.mean() * len(variances) / len(x) / 10
        scales = (variances + damping + 1e-12).sqrt()
        self.whiten = axes / scales

        if block.down.bias is not None:
            self.output_mean = mean(y)
        fisher, basis = _eigen(gradients.float() / len(gradients) ** 0.5)
        spreads = spread((y - self.output_mean) @ basis)
        self.to_basis, self.from_basis = basis / spreads, (basis * spreads).T.contiguous()
        self.importance = (fisher + _FISHER_DAMPING * fisher.mean()) * spreads.square() / 2
        encoded, target = self.encode_input(x).float(), self.encode_output(y).float()
        self.usual_size = (target.square() @ self.importance).median()

        old = []
        for index, layer in enumerate(block.inputs):
            bias = 0 if layer.bias is None else layer.bias.float()
            old.append(self._product(x, matrix(layer)).float() + bias)
            scale = spread(old[-1] - mean(old[-1]) * (index == 0))
            self.ups[index].copy_((axes * scales).T @ matrix(layer) / scale)
            self.up_biases[index].copy_((self.input_mean @ matrix(layer) + bias) / scale)
        dtype = block.down.weight.dtype
        wanted = block.site.activation(old[0].to(dtype)).float() * (old[1] if len(old) > 1 else 1)

        # Move each unit's threshold to a quantile. With no bias, the inputs' mean direction serves as one.
        z = self.up(0, encoded).float()
        shift = z[:: max(1, len(z) // 1024)].quantile(min(zeros, _FIRST_ZEROS), dim=0)
        if block.inputs[0].bias is None:
            self.ups[0].sub_(mean(encoded)[:, None] * shift)
        else:
            self.up_biases[0].sub_(shift)

        # Scale each new unit to its old one, by least squares.
        hidden = self.activate(self.up(0, encoded).float()) * (self.up(1, encoded) if len(old) > 1 else 1)
        if block.down.bias is not None:
            self.hidden_mean = mean(hidden)
        hidden -= self.hidden_mean
        slopes = mean(hidden * wanted) / spread(hidden).square()
        self.down.copy_(slopes[:, None] * matrix(block.down) @ self.to_basis)

    @torch.no_grad()
    def write_back(self) -> None:
        """Give the block's layers these weights, in their own coordinates."""
        for layer, up, bias in zip(self.block.inputs, self.ups, self.up_biases, strict=True):
            weight = self.whiten @ up
            assign(layer, weight, bias - self.input_mean @ weight)
        bias = (self.down_bias - self.hidden_mean @ self.down) @ self.from_basis + self.output_mean
        assign(self.block.down, self.down @ self.from_basis, bias)


def activity(z: Tensor) -> tuple[Tensor, Tensor]:
    """A continuous count of the share of `z` above zero, and the true share.

    Unlike an L1 penalty, it levels off, so it does not shrink the large values that carry the signal.
    """
    capped = nn.functional.hardtanh(z, 0, _PENALTY_WIDTH)
    count = capped.detach().sign().sum(-1, dtype=torch.float32).mean()
    return capped.mean().float() / _PENALTY_WIDTH, count / z.shape[-1]


def _token_weights(size: Tensor, usual: Tensor) -> Tensor:
    """1, but less for the few tokens with huge outputs, such as the first of a text."""
    return (4 * usual.clamp_min(1e-30) / size).clamp_max(1)


def _eigen(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues and eigenvectors of `rows.T @ rows`."""
    values, vectors = torch.linalg.eigh((rows.T @ rows).cpu().double())
    return values.clamp_min(0).to(rows), vectors.to(rows).contiguous()
