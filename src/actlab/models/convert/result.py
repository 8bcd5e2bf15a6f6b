"""What a conversion reports."""

from dataclasses import asdict, dataclass, field
from typing import Any

from actlab.common.wording import duration, plural
from actlab.models.inspect.sites import some

LEAST_SPEED_UP = 1.1
MOST_LOSS, MOST_LOSS_ELSEWHERE = 0.05, 0.2
"""The quality that may be lost on the first held-out set, and on any other."""

_WORDS = {
    "perplexity": "perplexity rose by {:.1%}",
    "agreement": "{:.1%} of the top predictions changed",
    "relative error": "the outputs moved by {:.1%}",
}


@dataclass(frozen=True)
class Quality:
    """The model before and after, on one held-out set."""

    data: str
    metric: str
    """`perplexity` for a language model, `agreement` with the original's top class for other logits, and
    otherwise the outputs' `relative error`."""
    before: float
    after: float
    divergence: float
    """From the original: the KL divergence of logits, or the relative squared error."""
    zeros_before: float
    zeros_after: float
    predictions: int

    @property
    def lost(self) -> float:
        return self.after / self.before - 1 if self.metric == "perplexity" else abs(self.after - self.before)


@dataclass(frozen=True)
class Speed:
    unit: str
    before: float
    after: float
    """With `actlab.accelerate`."""
    device: str


@dataclass
class Conversion:
    """Print it, or read its fields."""

    activation: str
    blocks: list[str]
    left: list[str]
    """Activations that are in no feed-forward block, and stay as they were."""
    quality: list[Quality]
    speed: Speed | None
    seconds: float
    fit_steps: int
    distil_steps: int
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def drawbacks(self) -> list[str]:
        """Why the conversion was not worth it. Empty if it was."""
        found = [
            f"{_WORDS[each.metric].format(each.lost)} on {each.data} (limit {most:.0%})"
            for index, each in enumerate(self.quality)
            if not each.lost <= (most := MOST_LOSS_ELSEWHERE if index else MOST_LOSS)
        ]
        if self.speed is None:
            found.append("no gain in speed could be measured")
        elif (ratio := self.speed.after / self.speed.before) < LEAST_SPEED_UP:
            found.append(f"it runs at {ratio:.2f}x the original's speed (at least {LEAST_SPEED_UP}x wanted)")
        return found

    @property
    def worth_it(self) -> bool:
        return not self.drawbacks

    @property
    def verdict(self) -> str:
        if self.worth_it:
            return "Worth it: the model keeps its quality, and runs faster with actlab.accelerate."
        return f"Not worth it: {'; '.join(self.drawbacks)}. Keep the original."

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"worth_it": self.worth_it, "verdict": self.verdict}

    def __repr__(self) -> str:
        rows = [("", "before", "after")]
        for each in self.quality:
            style = ",.1f" if each.metric == "perplexity" else ".1%"
            label = f"{each.metric} on {each.data} ({plural(each.predictions, 'prediction')})"
            rows.append((label, format(each.before, style), format(each.after, style)))
        first = self.quality[0]
        rows.append((f"zeros on {first.data}", f"{first.zeros_before:.1%}", f"{first.zeros_after:.1%}"))
        if speed := self.speed:
            rows.append((f"{speed.unit} on {speed.device}", f"{speed.before:,.1f}", f"{speed.after:,.1f}"))
        width = max(len(label) for label, *_ in rows)
        lines = [
            f"Converted {plural(len(self.blocks), 'block')} to {self.activation} in {duration(self.seconds)}."
        ]
        lines += [f"{label:<{width}}  {before:>9}  {after:>9}" for label, before, after in rows]
        lines += [f"Not converted: {some(self.left)}"] if self.left else []
        lines += [f"Warning: {text}" for text in self.warnings] + [f"Note: {text}" for text in self.notes]
        return "\n".join([*lines, self.verdict])
