"""Sequence packing, the training step, the optimizer, the training loop and checkpoints."""
