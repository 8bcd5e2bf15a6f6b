"""The vision network's training step as Triton kernels, for NVIDIA GPUs from Ampere on.

Maps are laid out as (height, width, images, channels). A tile of a convolution is then one place of many
images: its loads are dense blocks, and filter taps that fall on the padding are skipped, not multiplied by
zero. That is 18% of the work on a 7x7 map and 40% on a 3x3 one.
"""
