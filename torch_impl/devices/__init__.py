"""Device and precision selection, CUDA graphs, and `torch.compile`."""
