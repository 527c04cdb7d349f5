"""fairseq's encoder layer, without the second copy of its weights."""

from argparse import Namespace

import torch
from fairseq.data import Dictionary
from fairseq.models.transformer import TransformerModel

import fairseq_plugins  # noqa: F401 (patches the layer)


def stock_model():
    words = Dictionary()
    words.add_symbol("word")
    sizes = Namespace(
        encoder_layers=1, decoder_layers=1, encoder_embed_dim=16, encoder_ffn_embed_dim=16
    )
    task = Namespace(source_dictionary=words, target_dictionary=words)
    return TransformerModel.build_model(sizes, task).eval()


def test_a_stock_model_compiles_with_torchscript_and_stores_no_copy():
    model = stock_model()
    model.load_state_dict(stock_model().state_dict())  # which would switch on the fast path
    inputs = torch.tensor([[4, 4, 2], [1, 4, 2]]), torch.tensor([3, 2]), torch.tensor([[2], [2]])
    torch.testing.assert_close(torch.jit.script(model)(*inputs)[0], model(*inputs)[0])
    assert not [name for name in model.state_dict() if name.endswith("_weight")]
