"""`actlab bench`: the activations timed beside their peers."""

from actlab.tools.bench.timing import bench

__all__ = ["bench"]
