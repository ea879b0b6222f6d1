"""The gradient check, which compares the gradients that autograd computed with those that the optimizer received."""
