"""Backpropagation for each function of the forward pass, and a training loop. Read the modules in the same order.

`d_x` is the gradient of the loss with respect to `x`, and has the shape of `x`. Each `f_backward` takes the gradient of
the output of `f`, applies the chain rule to the lines of `f` from last to first, and returns the gradients of the
inputs of `f`. Where `f` uses a value twice, the gradients from the two uses are summed.

These functions take a `tape` instead of `params`. It is the same tree, with two more kinds of entry:

    tape["weight"]        a weight or a dropout mask, as in `params`
    tape["scores_BHTS"]   an intermediate that the forward pass computed in this component, by its variable name
    tape["d_weight"]      a weight's gradient, which is accumulated from zero
"""
