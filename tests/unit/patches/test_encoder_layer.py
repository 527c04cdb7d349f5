"""A stock model and its search, which still compile with TorchScript."""

from argparse import Namespace

import pytest
import torch
from fairseq.data import Dictionary
from fairseq.models.transformer import TransformerModel
from fairseq.sequence_generator import SequenceGenerator

import fairseq_plugins  # noqa: F401 (patches the layer)


def stock_model():
    words = Dictionary()
    words.add_symbol("word")
    sizes = Namespace(
        encoder_layers=1, decoder_layers=1, encoder_embed_dim=16, encoder_ffn_embed_dim=16
    )
    task = Namespace(source_dictionary=words, target_dictionary=words)
    return TransformerModel.build_model(sizes, task).eval()


def test_a_stock_model_stores_no_copy():
    assert not [name for name in stock_model().state_dict() if name.endswith("_weight")]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has removed it")
def test_a_stock_model_compiles_with_torchscript():
    model = stock_model()
    model.load_state_dict(stock_model().state_dict())  # which would switch on the fast path
    inputs = torch.tensor([[4, 4, 2], [1, 4, 2]]), torch.tensor([3, 2]), torch.tensor([[2], [2]])
    torch.testing.assert_close(torch.jit.script(model)(*inputs)[0], model(*inputs)[0])
    assert banned_after([4, 0, 4], torch.jit.script) == [0]


def banned_after(tokens, compiled=lambda module: module):
    model = stock_model()
    search = SequenceGenerator([model], model.decoder.dictionary, no_repeat_ngram_size=2)
    blocker, buffer = compiled(search.repeat_ngram_blocker), torch.tensor([[2, *tokens, 1, 1]])
    return blocker(buffer, torch.zeros(1, 5), 1, 1, len(tokens))[0].isinf().nonzero()[:, 0].tolist()


def test_fairseqs_search_bans_a_repeated_ngram():
    assert banned_after([4, 0, 4]) == [0]
    assert banned_after([4, 0, 3]) == []
