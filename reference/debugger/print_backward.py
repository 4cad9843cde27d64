"""Print one training step for `--target`: the loss, the backward pass and the weight update."""

import numpy as np

from reference.backward.tape import Arrays
from reference.backward.training import update
from reference.debugger.labels import format_token, format_tokens
from reference.debugger.print_forward import format_decoder_steps, print_tensor_summaries
from reference.debugger.session import DebugSession, GradientCheck
from reference.debugger.tables import print_paragraph, print_table
from reference.loss import token_losses
from reference.optimizer import clip
from reference.primitives import Floats, softmax
from reference.trace import TracedTensor

RESIDUAL_STREAM_GRADIENTS = ("d_final", "d_memory", "d_output", "d_embedded")


def print_training_step(session: DebugSession, *, verbose: bool) -> None:
    """Print one training step on `session.batch`. With `verbose`, list every gradient, not only the per-layer norms."""
    logits_BTV = session.compute_logits(session.weights)
    _print_losses(session, logits_BTV)

    gradients = session.compute_gradients()
    gradient_check = session.check_gradients(gradients)
    tensors = session.trace_backward()
    _print_logit_gradients(session, tensors["output.d_logits"].value[0])
    if verbose:
        print_tensor_summaries(tensors)
    else:
        _print_gradient_norms(session, tensors)
    _print_gradient_check(gradient_check)

    history = [clip(gradients, session.recipe.clip_norm)]
    updated_weights = update(session.weights, history, session.config, session.recipe, progress=0.0)
    _print_update(session, logits_BTV, updated_weights)


def _compute_label_probabilities(session: DebugSession, logits_BTV: Floats) -> Floats:
    labels_T = session.batch.labels_BT[0]
    return softmax(logits_BTV[0])[np.arange(len(labels_T)), labels_T]


def _print_losses(session: DebugSession, logits_BTV: Floats) -> None:
    smoothing = session.recipe.smoothing
    losses_T = token_losses(logits_BTV, session.batch.labels_BT, smoothing)[0]
    probabilities_T = _compute_label_probabilities(session, logits_BTV)
    formula = f"−log p, with label smoothing {smoothing}" if smoothing else "−log p"
    print_paragraph(f"1. The loss. The model assigns each label a probability p, and its loss is {formula}:")
    rows = [["input", "label", "p", "loss", "argmax"]]
    for position, step_tokens in enumerate(format_decoder_steps(session)):
        top_token = format_token(session.tokenizer, logits_BTV[0, position].argmax())
        rows.append([*step_tokens, f"{probabilities_T[position]:.2%}", f"{losses_T[position]:.3f}", top_token])
    rows.append(["mean", "", "", f"{losses_T.mean():.3f}", ""])
    print_table(rows, align="<<>><")


def _print_logit_gradients(session: DebugSession, d_logits_TV: Floats) -> None:
    print_paragraph(
        "2. The backward pass starts at output.d_logits. Gradient descent raises a logit whose gradient is negative, "
        "and lowers one whose gradient is positive:"
    )
    rows = [["input", "most negative", "", "most positive", ""]]
    for (input_token, _), d_logits_V in zip(format_decoder_steps(session), d_logits_TV, strict=True):
        row = [input_token]
        for token_id in (d_logits_V.argmin(), d_logits_V.argmax()):
            row += [format_token(session.tokenizer, token_id), f"{d_logits_V[token_id]:+.4f}"]
        rows.append(row)
    print_table(rows, align="<<><>")


def _print_gradient_norms(session: DebugSession, tensors: dict[str, TracedTensor]) -> None:
    print_paragraph("The gradient propagates through the decoder, then the encoder. Its L2 norm at each token:")
    decoder_tokens = [input_token for input_token, _ in format_decoder_steps(session)]
    _print_stack_gradient_norms("decoder", decoder_tokens, tensors)
    print()
    _print_stack_gradient_norms("encoder", format_tokens(session.tokenizer, session.batch.source_BS[0]), tensors)


def _print_stack_gradient_norms(stack_name: str, tokens: list[str], tensors: dict[str, TracedTensor]) -> None:
    rows = [["", *tokens]]
    for name, tensor in tensors.items():
        if name.startswith(stack_name) and name.endswith(RESIDUAL_STREAM_GRADIENTS):
            norms_T = np.linalg.norm(tensor.value[0], axis=-1)
            rows.append([name] + [f"{norm:.4f}" for norm in norms_T])
    print_table(rows, align="<>")


def _print_gradient_check(check: GradientCheck) -> None:
    print_paragraph("Gradient check: the derivative of the loss along a random direction in weight space:")
    rows = [["backward pass", f"{check.analytic:.12f}"], ["complex step", f"{check.complex_step:.12f}"]]
    print_table(rows, align="<>")


def _print_update(session: DebugSession, old_logits_BTV: Floats, updated_weights: Arrays) -> None:
    recipe = session.recipe
    parameter_count = sum(weight.size for weight in updated_weights.values())
    print_paragraph(
        f"3. One optimizer step updates the {parameter_count:,} parameters ({recipe.optimizer}, learning_rate "
        f"{recipe.learning_rate:g}). Nothing is saved."
    )
    new_logits_BTV = session.compute_logits(updated_weights)
    old_probabilities_T = _compute_label_probabilities(session, old_logits_BTV)
    new_probabilities_T = _compute_label_probabilities(session, new_logits_BTV)
    rows = [["input", "label", "p before", "p after"]]
    for position, step_tokens in enumerate(format_decoder_steps(session)):
        rows.append([*step_tokens, f"{old_probabilities_T[position]:.2%}", f"{new_probabilities_T[position]:.2%}"])
    old_loss = token_losses(old_logits_BTV, session.batch.labels_BT, recipe.smoothing).mean()
    new_loss = token_losses(new_logits_BTV, session.batch.labels_BT, recipe.smoothing).mean()
    rows.append(["loss", "", f"{old_loss:.3f}", f"{new_loss:.3f}"])
    print_table(rows, align="<<>")
