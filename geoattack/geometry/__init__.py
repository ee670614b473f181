"""Public, differentiable functions on SPD matrices and hyperbolic space."""
