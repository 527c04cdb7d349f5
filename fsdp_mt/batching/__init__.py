"""What a micro-batch needs besides its tokens: positions, masks and rows, made on the host."""
