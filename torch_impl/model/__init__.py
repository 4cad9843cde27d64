"""The PyTorch twin of `reference`: the same files, functions, weights and named intermediates."""
