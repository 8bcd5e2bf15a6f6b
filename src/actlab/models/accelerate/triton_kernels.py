"""Matrix-vector products for one token that skip units. A masked load reads no memory.

The weight has one row of `WIDTH` values for each of `UNITS` hidden units. A pointer may be None.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def _dots(rows_at, x_at, unit, wanted, WIDTH: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr):
    """For the wanted units, each row's product with `x`."""
    sums = tl.zeros((TALL, WIDE), tl.float32)
    for left in range(0, WIDTH, WIDE):
        col = left + tl.arange(0, WIDE)
        x = tl.load(x_at + col, mask=col < WIDTH, other=0).to(tl.float32)
        inside = wanted[:, None] & (col < WIDTH)[None, :]
        rows = tl.load(rows_at + unit[:, None] * WIDTH + col[None, :], mask=inside, other=0)
        sums += rows.to(tl.float32) * x[None, :]
    return tl.sum(sums, 1)


@triton.jit
def project(
    x_at,
    rows_at,
    bias_at,
    factor_at,
    codes_at,
    bounds_at,
    y_at,
    largest_input,
    largest_bias,
    UNITS: tl.constexpr,
    WIDTH: tl.constexpr,
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
):
    """`rows @ x + bias`, but 0 where `factor` is 0, or where the screen shows a negative value."""
    unit = tl.program_id(0).to(tl.int64) * TALL + tl.arange(0, TALL)
    inside = unit < UNITS
    bias = tl.zeros((TALL,), tl.float32)
    if bias_at is not None:
        bias += tl.load(bias_at + unit, mask=inside, other=0).to(tl.float32)
    sizes, squares = tl.zeros((WIDE,), tl.float32), tl.zeros((WIDE,), tl.float32)
    for left in range(0, WIDTH, WIDE):
        col = left + tl.arange(0, WIDE)
        x = tl.load(x_at + col, mask=col < WIDTH, other=0).to(tl.float32)
        sizes += tl.abs(x)
        squares += x * x
    size = tl.zeros((TALL,), tl.float32) + tl.sum(sizes)
    if factor_at is not None:
        factor = tl.load(factor_at + unit, mask=inside, other=0).to(tl.float32)
        skip = (factor == 0) & (tl.abs(bias) <= largest_bias)
    else:
        scale = tl.load(bounds_at + 3 * unit, mask=inside, other=0)
        error = tl.load(bounds_at + 3 * unit + 1, mask=inside, other=0)
        codes = tl.load(bounds_at + 3 * unit + 2, mask=inside, other=0)
        # The sum with the codes rounds once at each of its steps. Squares below 1e-37 may have been lost.
        error += codes * ((WIDTH // WIDE + 16) * 2e-7)
        norm = tl.sqrt(tl.sum(squares) + WIDTH * 1e-37)
        upper = _dots(codes_at, x_at, unit, inside, WIDTH, TALL, WIDE) + error * norm
        skip = scale * upper + bias < 0
    wanted = inside & ~(skip & (size <= largest_input))
    y = tl.where(wanted, _dots(rows_at, x_at, unit, wanted, WIDTH, TALL, WIDE) + bias, 0.0)
    tl.store(y_at + unit, y.to(y_at.dtype.element_ty), mask=inside)


@triton.jit
def sum_parts(
    hidden_at,
    rows_at,
    sums_at,
    UNITS: tl.constexpr,
    WIDTH: tl.constexpr,
    PART: tl.constexpr,
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
):
    """`hidden @ rows` over each run of `PART` units, into fp32 sums shaped (parts, WIDTH)."""
    part, col = tl.program_id(1).to(tl.int64), tl.program_id(0) * WIDE + tl.arange(0, WIDE)
    sums = tl.zeros((TALL, WIDE), tl.float32)
    for top in range(0, PART, TALL):
        unit = part * PART + top + tl.arange(0, TALL)
        hidden = tl.load(hidden_at + unit, mask=unit < UNITS, other=0).to(tl.float32)
        inside = ~(hidden == 0)[:, None] & (col < WIDTH)[None, :]
        rows = tl.load(rows_at + unit[:, None] * WIDTH + col[None, :], mask=inside, other=0)
        sums += rows.to(tl.float32) * hidden[:, None]
    tl.store(sums_at + part * WIDTH + col, tl.sum(sums, 0), mask=col < WIDTH)


@triton.jit
def finish(sums_at, bias_at, y_at, WIDTH: tl.constexpr, PARTS: tl.constexpr, WIDE: tl.constexpr):
    """Adds the parts in a fixed order, where atomic sums would differ from call to call."""
    col = tl.program_id(0) * WIDE + tl.arange(0, WIDE)
    at = sums_at + tl.arange(0, PARTS)[:, None] * WIDTH + col[None, :]
    y = tl.sum(tl.load(at, mask=(col < WIDTH)[None, :], other=0), 0)
    if bias_at is not None:
        y += tl.load(bias_at + col, mask=col < WIDTH, other=0).to(tl.float32)
    tl.store(y_at + col, y.to(y_at.dtype.element_ty), mask=col < WIDTH)
