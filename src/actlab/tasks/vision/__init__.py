"""Image classification with the CIFAR-10 speedrun network."""
