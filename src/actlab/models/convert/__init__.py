"""Moving a trained model to an activation whose outputs are mostly zero."""

from actlab.models.convert.api import convert
from actlab.models.convert.result import Conversion
from actlab.models.convert.training import Progress

__all__ = ["Conversion", "Progress", "convert"]
