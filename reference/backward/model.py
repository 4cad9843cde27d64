"""The backward pass of the Transformer: the output projection, then the decoder, then the encoder."""

import numpy as np

from reference.backward.embedding import embed_backward
from reference.backward.layers import decoder_layer_backward, encoder_layer_backward, norm_backward
from reference.backward.options import require_derivative
from reference.backward.primitives import linear_backward
from reference.backward.tape import Tape
from reference.config import ModelConfig
from reference.primitives import Floats, Ints


def encode_backward(tape: Tape, config: ModelConfig, source_BS: Ints, d_memory_BSD: Floats) -> None:
    """Backpropagate through the encoder stack, from its last layer to its embedding."""
    d_states = norm_backward(tape["norm"], config, d_memory_BSD) if config.final_norm else d_memory_BSD
    for index in reversed(range(config.encoder_layers)):
        d_states = encoder_layer_backward(tape[str(index)], config, d_states)
    d_embedded_BSD = d_states
    embed_backward(tape["embedding"], config, source_BS, d_embedded_BSD)


def decode_backward(
    tape: Tape, config: ModelConfig, target_BT: Ints, memory_BSD: Floats, d_final_BTD: Floats
) -> Floats:
    """Backpropagate through the decoder stack. Return the memory's gradient, which is summed over the layers."""
    d_states = norm_backward(tape["norm"], config, d_final_BTD) if config.final_norm else d_final_BTD
    d_memory_BSD = np.zeros_like(memory_BSD)
    for index in reversed(range(config.decoder_layers)):
        d_states, d_memory_via_layer_BSD = decoder_layer_backward(tape[str(index)], config, memory_BSD, d_states)
        d_memory_BSD += d_memory_via_layer_BSD
    d_embedded_BTD = d_states
    embed_backward(tape["embedding"], config, target_BT, d_embedded_BTD)
    return d_memory_BSD


def project_backward(tape: Tape, states_BTD: Floats, d_logits_BTV: Floats) -> Floats:
    """With tied embeddings, this function and both calls of `embed_backward` accumulate into the same array."""
    return linear_backward(tape, states_BTD, d_logits_BTV)


def backward(tape: Tape, config: ModelConfig, source_BS: Ints, target_BT: Ints, d_logits_BTV: Floats) -> None:
    """Backpropagate `d_logits_BTV` through the model, and accumulate every weight's gradient on `tape`."""
    require_derivative(config)
    d_states_BTD = project_backward(tape["output"], tape["states_BTD"], d_logits_BTV)
    d_memory_BSD = decode_backward(tape["decoder"], config, target_BT, tape["memory_BSD"], d_final_BTD=d_states_BTD)
    encode_backward(tape["encoder"], config, source_BS, d_memory_BSD)
