"""Random weights at which every operation affects the logits. A standard initialization hides most bugs."""

import torch
from torch import Tensor, nn

from parity_tests.checker.isolation import ModelCopy


def randomize_weights(model_copy: ModelCopy) -> None:
    """Overwrite the trainable tensors of `model_copy`."""
    embedding_ids = {id(module.weight) for module in model_copy.modules if isinstance(module, nn.Embedding)}
    for tensor in model_copy.tensors:
        if tensor.requires_grad and tensor.is_floating_point() and tensor.numel():
            tensor.data = sample_weight(tensor.data, is_embedding=id(tensor) in embedding_ids).to(tensor.dtype)


def sample_weight(weight: Tensor, is_embedding: bool) -> Tensor:
    """Return a replacement for `weight`, with a standard deviation of 0.5/√fan_in if it is a matrix.

    At twice that, a deep stack collapses the hidden states, which hides the bugs in its last layers.
    """
    noise = torch.rand(weight.shape, dtype=torch.float32, device=weight.device).sub_(0.5)
    if weight.numel() == max(weight.shape, default=1):
        return 0.3 * noise + (weight.mean() > 0.5)  # a gain stays near 1, and a bias near 0
    fan_in = weight.squeeze().shape[-1]
    # An embedding table may or may not be multiplied by √d, so its scale is between the best values for the two cases.
    exponent = 0.25 if is_embedding else 0.5
    return noise.mul_(3**0.5 / fan_in**exponent)
