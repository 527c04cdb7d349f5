"""Small random models that end their sentences, and the commands that run them, in process."""

import contextlib
import io
import json
import random
from unittest import mock

import torch

from fsdp_mt_cli.main import main
from tests.support.checkpoints import read_checkpoint
from tests.support.decoding import PREFIXED, untrained


def lively(data, folder, options=PREFIXED, seed=1):
    """Its weights are so large that each token matters, and its translations differ in length."""
    path = untrained(data, folder, f"--max-target-positions 30 {options}", seed)
    state, generator = read_checkpoint(path), torch.Generator().manual_seed(seed)
    for name, tensor in state["model"].items():
        if name.endswith("_proj.weight"):
            tensor.normal_(0, 0.5, generator=generator)
    rows, bias = (
        state["model"][f"decoder.{n}"] for n in ("output_projection.weight", "layer_norm.bias")
    )
    for row, symbol in enumerate(state["task_state"]["target_symbols"]):
        rows[row] *= 0.01 if symbol.startswith(("<0x", "__", "<unk", "<s>")) else 1
    bias += 1.5 * rows[2] / rows[2].square().sum()  # EOS
    torch.save(state, folder / "lively.pt")
    return folder / "lively.pt"


def sentences(count, seed=0):
    rng = random.Random(seed)
    return [
        " ".join(f"e{rng.randrange(20)}" for _ in range(rng.randint(1, 9))) for _ in range(count)
    ]


def printed(command, lines=()):
    """The lines that `fsdp-mt` writes. An error is raised as `SystemExit`, with them as `lines`."""
    stdin = io.TextIOWrapper(io.BytesIO("".join(f"{line}\n" for line in lines).encode()))
    stdout = io.TextIOWrapper(io.BytesIO(), "utf-8")

    def written():
        stdout.flush()
        return stdout.buffer.getvalue().decode().split("\n")[:-1]

    with mock.patch("sys.stdin", stdin), contextlib.redirect_stdout(stdout):
        try:
            main(command.split() if isinstance(command, str) else list(map(str, command)))
        except SystemExit as error:
            error.lines = written()
            raise
    return written()


def records(command, lines=()):
    return list(map(json.loads, printed(command, lines)))
