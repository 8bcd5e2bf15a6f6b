"""Random streams that the arms of one seed share, so that their scores differ by the arm and little else."""

from hashlib import sha256

import torch


def stream(seed: int, purpose: str, device: str | torch.device = "cpu") -> torch.Generator:
    """A generator for one purpose, such as one layer's weights. What others draw does not move it."""
    digest = sha256(f"{seed} {purpose}".encode()).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest[:7]))
