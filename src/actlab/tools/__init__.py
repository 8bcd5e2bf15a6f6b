"""Tools that work on any `nn.Module`."""
