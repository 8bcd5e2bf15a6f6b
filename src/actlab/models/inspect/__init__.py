"""Where a model has its activations, and how data flows between its layers. All the tools share it."""
