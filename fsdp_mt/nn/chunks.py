"""How the loss cuts a batch up. The planner asks too, so this doesn't import torch."""

# Elements that go through several operations together: on a CPU, while they are in its cache.
BLOCK = {"cpu": 2**19, "cuda": 2**26}


def loss_chunk_tokens(vocabulary: int, on_gpu: bool) -> int:
    """Enough for the matmuls to run at full speed, and on a GPU to outlast their launches."""
    return max(1024, 2**19 // vocabulary * 256) if on_gpu else 256
