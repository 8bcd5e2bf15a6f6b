"""The vision network on a CPU: quicker convolutions, and C++ kernels for the layers between them.

Maps are channels-last. A kernel takes any number of channels that is a multiple of 4.
"""
