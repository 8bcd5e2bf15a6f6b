"""What works on any `nn.Module`: swap, watch and sparsity."""
