"""The built-in activations. An entry here is all that a new one takes.

From an entry follow its name, its function (`actlab.relu2`), its exported class (`actlab.ReLU2`), its
derivative, its kernels and its conformance tests. A docstring's first line is what `actlab list` shows. A
formula's arguments with defaults are its constants; one called `dim` is given the channel dimension.

Squares are products, because CUDA autocast runs `x ** 2` in fp32.
"""

import math
import sys

import torch
from torch import Tensor
from torch.nn import functional as F

from actlab.activations.modules import Builtin, Concat, gated_unit

_NEVER = sys.maxsize  # For `fuse_from`, where no kernel would be quicker than PyTorch's.


class ReLU2(Builtin, name="relu2", fuse_from=1 << 16):
    """relu(x)², the squared ReLU of Primer

    So et al., arXiv 2109.08668.
    """

    @staticmethod
    def formula(x: Tensor) -> Tensor:
        positive = torch.relu(x)
        return positive * positive


class ConcatReLU2(Concat, name="concat_relu2", fuse_from=1 << 13):
    """relu(cat([x, -x]))², twice as wide as its input"""

    formula = staticmethod(ReLU2.formula)


class SignSquare(Builtin, name="sign_square", fuse_from=1 << 16):
    """sign(x)·x²"""

    @staticmethod
    def formula(x: Tensor) -> Tensor:
        return x * x.abs()


class StarReLU(Builtin, name="star_relu", learn={"scale": 1.0, "bias": 0.0}, fuse_from=3 << 14):
    """scale·relu(x)² + bias, both learned (StarReLU)

    MetaFormer, arXiv 2210.13452, with the starting values of its code.
    """

    @staticmethod
    def formula(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return scale * ReLU2.formula(x) + bias


class LeakyReLU2(Builtin, name="leaky_relu2", fuse_from=1 << 16):
    """leaky_relu(x, slope)², with slope=0.5

    From entries to openai/parameter-golf.
    """

    @staticmethod
    def formula(x: Tensor, slope: float = 0.5) -> Tensor:
        leaky = F.leaky_relu(x, slope)
        return leaky * leaky


class ASQU(Builtin, name="asqu", learn={"beta": 0.25}, per_channel=True, fuse_from=3 << 12):
    """x² above zero and beta·x² below, beta learned (ASQU)

    openai/parameter-golf, pull request 1035. The starting value is our choice: it equals `leaky_relu2`.
    """

    @staticmethod
    def formula(x: Tensor, beta: Tensor) -> Tensor:
        return x * torch.where(x > 0, x, beta * x)


class SmeLU(Builtin, name="smelu", fuse_from=1 << 11):
    """0 below -1, (x + 1)²/4 up to 1, then x (SmeLU)

    Shamir et al., arXiv 2010.09931, with its β set to 1.
    """

    @staticmethod
    def formula(x: Tensor) -> Tensor:
        shifted = x.clamp(-1, 1) + 1
        return torch.where(x >= 1, x, 0.25 * shifted * shifted)


class XIELU(
    Builtin,
    name="xielu",
    learn={"alpha_p": round(math.log(math.expm1(0.8)), 9), "alpha_n": round(math.log(math.expm1(0.3)), 9)},
    fuse_from=1 << 11,
):
    """a·x² + x/2 above zero and b·(eˣ - 1 - x) + x/2 below, a and b learned (xIELU)

    arXiv 2411.13010. As in Transformers, a = softplus(alpha_p) and b = 0.5 + softplus(alpha_n), and both
    start at 0.8. Transformers clamps x at -1e-6 inside the exponential, which makes its slope -0.3 at zero;
    this has no clamp, and a slope of 0.5 there.
    """

    @staticmethod
    def formula(x: Tensor, alpha_p: Tensor, alpha_n: Tensor) -> Tensor:
        above, below = torch.relu(x), torch.where(x > 0, 0.0, x)
        excess = F.softplus(alpha_n)
        return above * (F.softplus(alpha_p) * above + 0.5) + (
            (excess + 0.5) * torch.expm1(below) - excess * below
        )


class GELU(Builtin, name="gelu", fuse_from=1 << 20, native=True):
    """x·Φ(x), the usual baseline"""

    @staticmethod
    def formula(x: Tensor) -> Tensor:
        return F.gelu(x)


class ConcatGELU(Concat, name="concat_gelu"):
    """gelu(cat([x, -x])), twice as wide as its input"""

    formula = staticmethod(GELU.formula)


class GELUTanh(Builtin, name="gelu_tanh", fuse_from=1 << 18, native=True):
    """GELU's tanh approximation, as in GPT-2"""

    @staticmethod
    def formula(x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")


class ReLU(Builtin, name="relu", fuse_from=_NEVER, native=True):
    """max(x, 0)"""

    @staticmethod
    def formula(x: Tensor) -> Tensor:
        return torch.relu(x)


class ConcatReLU(Concat, name="concat_relu"):
    """relu(cat([x, -x])), twice as wide as its input

    Shang et al., arXiv 1603.05201.
    """

    formula = staticmethod(ReLU.formula)


class LeakyReLU(Builtin, name="leaky_relu", fuse_from=_NEVER, native=True):
    """x above zero and slope·x below, with slope=0.01"""

    @staticmethod
    def formula(x: Tensor, slope: float = 0.01) -> Tensor:
        return F.leaky_relu(x, slope)


class PReLU(Builtin, name="prelu", learn={"weight": 0.25}, per_channel=True, fuse_from=3 << 12):
    """x above zero and weight·x below, weight learned (PReLU)

    He et al., arXiv 1502.01852. Its state dict is that of `nn.PReLU`.
    """

    @staticmethod
    def formula(x: Tensor, weight: Tensor) -> Tensor:
        return torch.where(x > 0, x, weight * x)


class ELU(Builtin, name="elu", fuse_from=1 << 18, native=True):
    """x above zero and alpha·(eˣ - 1) below, with alpha=1"""

    @staticmethod
    def formula(x: Tensor, alpha: float = 1.0) -> Tensor:
        return F.elu(x, alpha)


class SiLU(Builtin, name="silu", fuse_from=1 << 18, native=True):
    """x·sigmoid(x), also called Swish"""

    @staticmethod
    def formula(x: Tensor) -> Tensor:
        return F.silu(x)


class Mish(Builtin, name="mish", fuse_from=1 << 18, native=True):
    """x·tanh(softplus(x))"""

    @staticmethod
    def formula(x: Tensor) -> Tensor:
        return F.mish(x)


class TeLU(Builtin, name="telu"):
    """x·tanh(eˣ) (TeLU)

    Fernandez and Mali, arXiv 2412.20269. From x = 3 the tanh is 1 even in float64, so the clamp changes no
    value. Without it, eˣ overflows and the gradient is NaN, from x = 11.1 in fp16.
    """

    @staticmethod
    def formula(x: Tensor) -> Tensor:
        return x * torch.tanh(torch.exp(x.clamp(max=3)))


class PolyNorm(
    Builtin, name="polynorm", learn={"w1": 1 / 3, "w2": 1 / 3, "w3": 1 / 3, "bias": 0.0}, fuse_from=_NEVER
):
    """w1·N(x) + w2·N(x²) + w3·N(x³) + bias, all learned; N is an RMS norm over the channels (PolyNorm)

    Zhuo et al., arXiv 2411.03884. Computed in fp32 at least, since it takes sixth powers.
    """

    @staticmethod
    def formula(
        x: Tensor, w1: Tensor, w2: Tensor, w3: Tensor, bias: Tensor, dim: int = -1, eps: float = 1e-6
    ) -> Tensor:
        def norm(power: Tensor) -> Tensor:
            return power * torch.rsqrt((power * power).mean(dim, keepdim=True) + eps)

        x = x if x.dtype is torch.float64 else x.float()
        square = x * x
        return w1 * norm(x) + w2 * norm(square) + w3 * norm(square * x) + bias


# Shazeer, arXiv 2002.05202; and for dReLU, Turbo Sparse, arXiv 2406.05955.
gated_unit("swiglu", SiLU, "silu(gate)·up, a gated unit (SwiGLU)")
gated_unit("geglu", GELU, "gelu(gate)·up, a gated unit (GEGLU)")
gated_unit("reglu", ReLU, "relu(gate)·up, a gated unit (ReGLU)")
gated_unit("drelu", ReLU, "relu(gate)·relu(up), a gated unit (dReLU)", activates_up=True)
