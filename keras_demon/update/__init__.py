"""One step, from gradients to new weights. It takes a rule, state and values."""
