"""Which number formats a device is quick at."""

import torch


def has_bf16(device: str) -> bool:
    """Whether the hardware multiplies bf16 itself. Emulated, it is over ten times slower than fp32."""
    kind = torch.device(device).type
    if kind == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return kind == "cpu" and torch.cpu._is_avx512_bf16_supported()
