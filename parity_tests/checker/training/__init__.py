"""`check_training`: runs a user's training step on a copy of the model, and checks its loss and its updates."""
