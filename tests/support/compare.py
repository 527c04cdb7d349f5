import pytest
import torch

from tests.support.checkpoints import read_checkpoint


def relative_error(actual, expected):
    """The norm of the difference of two dicts of tensors, over the norm of the expected one."""
    assert actual.keys() == expected.keys()
    if not expected:
        return 0.0
    difference = sum(
        (actual[k].double().cpu() - expected[k].double()).square().sum() for k in expected
    )
    return (
        float(difference / sum(tensor.double().square().sum() for tensor in expected.values()))
        ** 0.5
    )


def assert_same_updates(actual, expected, rel=1e-4):
    assert expected
    assert [update["wpb"] for update in actual] == [update["wpb"] for update in expected]
    for key in ("loss", "gnorm"):
        assert [u[key] for u in actual] == pytest.approx([u[key] for u in expected], rel=rel), key


def load(save_dir):
    return torch.load(save_dir / "checkpoint_last.pt", weights_only=False)


def learnt(weights):
    """The tensors of a state dict that are parameters in the stock model and in ours."""
    unused = ("_weight", "_bias", "version", "_float_tensor")
    return {name: tensor for name, tensor in weights.items() if not name.endswith(unused)}


def stored(path):
    """The tensors that training changes, from a checkpoint of either kind or its save directory."""
    state = read_checkpoint(path / "checkpoint_last.pt" if path.is_dir() else path)
    return {
        "weights": learnt(state["model"]),
        "average": learnt(state["extra_state"].get("ema", {})),
        "optimizer": state["last_optimizer_state"]["state"],
    }


def assert_same_bits(actual, expected):
    torch.testing.assert_close(stored(actual), stored(expected), rtol=0, atol=0)
