"""Arms: `ACTIVATION[:option,...]`, where the activation is a name or `file.py:function`."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, count

from actlab.activations import Activation, resolve
from actlab.activations.original import unbuilt
from actlab.activations.registry import ActivationLike, split_options
from actlab.errors import UsageError, unknown
from actlab.tasks.base import Option

# A file's name ends at ".py:", so the colon of a Windows drive is not taken for a separator.
_ARM = re.compile(r"(?P<activation>.+?\.py:[^:]*|(?:\w:)?[^:]+\.py|[^:]*)(?::(?P<options>.*))?", re.DOTALL)
_EXAMPLE = "An arm looks like gelu, relu2:skip,alternate, gelu:lr=0.2 or file.py:function:skip."


@dataclass(frozen=True)
class Arm:
    name: str
    activation: Activation
    options: dict[str, Option]


def split_arm(text: str) -> tuple[str, str, dict[str, Option]]:
    """The arm's name without stray spaces, the name of its activation, and its options."""
    match = _ARM.fullmatch(text.strip())
    assert match, "the last alternative matches any text"
    activation = match["activation"].strip()
    if not activation:
        raise UsageError(f"Arm {text!r} names no activation. {_EXAMPLE}")
    if match["options"] is None:
        return activation, activation, {}
    options: dict[str, Option] = {}
    written = []
    for item in match["options"].split(","):
        key, equals, value = (part.strip() for part in item.partition("="))
        if key.isdigit() and options:
            raise UsageError(f"Arm {text!r}: a comma starts a new option. Write sites=246, or lr=0.5.")
        if not key.isidentifier() or (equals and not value):
            problem = f"cannot read the option {item.strip()!r}" if item.strip() else "an option is empty"
            raise UsageError(f"Arm {text!r}: {problem}. {_EXAMPLE}")
        if key in options:
            raise UsageError(f"Arm {text!r} sets {key!r} twice. Keep one.")
        options[key] = parsed = _value(value) if equals else True
        if isinstance(parsed, float) and not math.isfinite(parsed):
            raise UsageError(f"Arm {text!r}: {key} must be a finite number, not {value}.")
        written.append(key + equals + value)
    return f"{activation}:{','.join(written)}", activation, options


def _value(text: str) -> Option:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)  # type: ignore[return-value]
    return text


def parse_arms(given: Iterable[ActivationLike]) -> list[Arm]:
    arms: list[Arm] = []
    seen: dict[str, str] = {}
    for each in given:
        resolved = None if isinstance(each, str) else resolve(each)
        text = resolved.name if resolved else str(each)
        name, activation, options = split_arm(text)
        if "," in activation and ".py" not in activation:
            raise UsageError(f"Arm {text!r}: put spaces between arms, and a colon before options. {_EXAMPLE}")
        arm = Arm(name, *((resolved, {}) if resolved else split_options(activation, options)))
        # Objects may share a name, as two lambdas do.
        identity = repr((activation, sorted(options.items()), arm.activation.fingerprint))
        if identity in seen:
            raise UsageError(f"Arms {seen[identity]!r} and {name!r} are the same. Keep one.")
        numbered = (name.replace(activation, f"{activation}_{number}", 1) for number in count(2))
        seen[identity] = next(free for free in chain([name], numbered) if free not in seen.values())
        arms.append(replace(arm, name=seen[identity]))
    if not arms:
        raise UsageError(f"Name at least one arm. {_EXAMPLE}")
    return arms


def arms_by_name(given: Iterable[ActivationLike]) -> list[Arm]:
    """Arms whose activations only the user's script needs to know."""
    parsed = [split_arm(each if isinstance(each, str) else resolve(each).name) for each in given]
    if not parsed or len({repr((name, sorted(options.items()))) for _, name, options in parsed}) < len(
        parsed
    ):
        raise UsageError(f"Name at least one arm, and each arm once. {_EXAMPLE}")
    return [Arm(text, unbuilt(name), options) for text, name, options in parsed]


def find_arm(text: str, arms: list[Arm]) -> str:
    """The name of the arm that `text` means, whatever the order of its options."""
    name, activation, options = split_arm(text)
    for arm in arms:
        if split_arm(arm.name)[1:] == (activation, options):
            return arm.name
    raise unknown("baseline", name, [arm.name for arm in arms])
