"""fairseq's calls of what NumPy, torch and bitarray have removed or changed."""

import numpy as np
import torch
from fairseq.data import Dictionary, LanguagePairDataset, TokenBlockDataset, data_utils
from fairseq.data.huffman import HuffmanCodeBuilder
from fairseq.models.transformer import TransformerConfig, transformer_encoder
from fairseq.modules import DynamicCRF, transformer_layer

from fairseq_plugins.patches import libraries

LENGTHS = [1, 2, 3, 4, 9, 12]
LINES = [torch.full((length,), 4) for length in LENGTHS]


def test_batch_buckets_pad_to_the_lengths_of_real_sentences():
    pairs = LanguagePairDataset(LINES, LENGTHS, Dictionary(), num_buckets=2)
    assert [len(pairs[line]["source"]) for line in range(6)] == [3, 3, 3, 12, 12, 12]
    assert pairs.get_batch_shapes() == [(None, 3), (None, 12)]


def test_a_language_model_gets_one_block_for_each_sentence():
    blocks = TokenBlockDataset(LINES, LENGTHS, block_size=None, pad=1, eos=2, break_mode="eos")
    assert [len(blocks[line]) for line in range(6)] == LENGTHS


def test_masks_can_be_drawn_without_overlap():
    with data_utils.numpy_seed(1):
        mask = data_utils.compute_mask_indices((1, 100), None, 0.2, 5, no_overlap=True)
    assert mask.sum() == 20


def test_a_crf_gives_the_likelihood_of_its_targets():
    targets, emissions = torch.tensor([[1, 2]]), torch.randn(1, 2, 6)
    assert DynamicCRF(6, beam_size=3)(emissions, targets, targets > 0).item() < 0


def test_huffman_codes_decode():
    builder, words = HuffmanCodeBuilder(), ["a", "b", "a", "c"]
    builder.add_symbols(*words)
    coder = builder.build_code()
    assert [node.symbol for node in coder.decode(coder.encode(words))] == words


def test_an_encoder_runs_on_a_prerelease_of_torch(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.12.0a0+gitabc1234")
    for module in (transformer_layer, transformer_encoder):
        monkeypatch.setattr(module, "torch", libraries.torch_with_plain_version())
    cfg = TransformerConfig()
    cfg.encoder.layers, cfg.encoder.embed_dim, cfg.encoder.ffn_embed_dim = 1, 8, 8
    embedding = torch.nn.Embedding(4, 8, padding_idx=1)
    encoder = transformer_encoder.TransformerEncoderBase(cfg, Dictionary(), embedding)
    assert encoder(torch.tensor([[3, 2]]))["encoder_out"][0].shape == (2, 1, 8)


def test_numpy_itself_is_left_alone():
    assert data_utils.np is not np
    assert not {"float", "int"} & set(vars(np))
