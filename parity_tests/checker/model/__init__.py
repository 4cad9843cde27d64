"""`check_model`, in three phases.

1. `under_test` records one forward pass of a copy of the model.
2. `tracer` groups the recorded operators into steps (a norm, a rotation, an attention, ...). It infers each step's
   parameters, and verifies the step against the oracle on the model's own input values.
3. `architecture` checks how the steps are connected. A step that has no role there is reported as unexplained.

`invariants` and `gradients` test the model from outside, and need no knowledge of its design.
"""
