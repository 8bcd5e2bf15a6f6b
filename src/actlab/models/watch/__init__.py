"""Reading a model's activations while it trains, and finding where a failed run went wrong."""

from actlab.models.watch.watcher import Watch, watch

__all__ = ["Watch", "watch"]
