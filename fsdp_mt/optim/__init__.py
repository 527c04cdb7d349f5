"""Adam on the host, and gradient norms that stay exact on large tensors."""
