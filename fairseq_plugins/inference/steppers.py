"""A model as the search drives it: our own decoder through its caches, and any other by fairseq."""

from typing import Any

import torch
from fairseq.sequence_generator import EnsembleModel
from torch import Tensor, nn

from fairseq_plugins.models.layers import DecoderLayer
from fairseq_plugins.models.positions import embed_positions
from fairseq_plugins.models.stacks import Decoder
from fsdp_mt.nn.inference_kernels import InferenceKernels
from fsdp_mt.nn.linear import LastLinear, Linear
from fsdp_mt.search.caches import LayerCache, SearchCache
from fsdp_mt.search.loop import Stepper
from fsdp_mt.torch_compat import has_hooks

Inputs = dict[str, Tensor]  # fairseq's `src_tokens` and `src_lengths`


def start_stepper(
    model: Any, inputs: Inputs, steps: int, beams: int, kernels: InferenceKernels
) -> Stepper:
    """Encode the sources. `steps` and `beams` are the most that the search may have."""
    if model.training:
        model.eval()
    if _is_plain(model.decoder):
        return _CachedStepper(model, inputs, steps, beams, kernels)
    return _FairseqStepper(model, inputs, kernels)


def _is_plain(decoder: nn.Module) -> bool:
    """False if a pipeline or a program has changed it, for our step calls few of its modules."""
    if type(decoder) is not Decoder or vars(decoder).keys() & {"forward", "extract_features"}:
        return False
    layers = [module for module in decoder.modules() if isinstance(module, DecoderLayer)]
    projections = [
        module
        for layer in layers
        for name, module in layer.named_modules()
        if name.endswith(("_proj", "fc1", "fc2"))
    ]
    return (
        len(layers) == len(decoder.layers)
        and all(type(layer) is DecoderLayer for layer in layers)
        and all(type(each) in (Linear, LastLinear) and not has_hooks(each) for each in projections)
    )


class _CachedStepper:
    def __init__(
        self, model: Any, inputs: Inputs, steps: int, beams: int, kernels: InferenceKernels
    ) -> None:
        self._decoder, self._kernels = model.decoder, kernels
        self._normalized = model.get_normalized_probs
        with kernels:
            encoded = model.encoder.forward_torchscript(inputs)
        source, padding = encoded["encoder_out"][0], encoded["encoder_padding_mask"][0]
        self._cache = SearchCache(source.transpose(0, 1), padding, steps, beams, kernels)
        self._layers = [(layer, LayerCache(self._cache)) for layer in self._decoder.layers]

        self._positions = source.new_zeros(steps)
        if (table := self._decoder.embed_positions) is not None:
            numbers = torch.arange(steps, device=source.device) + self._decoder.padding_idx + 1
            self._positions = embed_positions(table, numbers, numbers[None])

    def log_probs(self, tokens: Tensor) -> Tensor:
        decoder, last = self._decoder, tokens[..., -1]
        if decoder.starts_from_pad and tokens.size(2) == 1:
            last = torch.full_like(last, decoder.padding_idx)
        x = decoder.embed_tokens(last) * decoder.embed_scale
        x += self._positions[tokens.size(2) - 1]
        if decoder.layernorm_embedding is not None:
            x = decoder.layernorm_embedding(x)
        self._cache.start_step(beams=tokens.size(1))
        for layer, cache in self._layers:
            x = layer(x, None, None, search=cache)
        for module in (decoder.layer_norm, decoder.project_out_dim):
            x = x if module is None else module(x)
        output = decoder.output_projection
        logits = self._kernels.linear(x, output.weight, output.bias)
        return self._normalized((logits, None), log_probs=True)

    def follow(self, parents: Tensor) -> None:
        self._cache.follow(parents)

    def keep(self, rows: list[int]) -> None:
        self._cache.keep(rows, (cache for _, cache in self._layers))


class _FairseqStepper:
    """Its rows are the beams of all sentences, and each has a copy of its source."""

    def __init__(self, model: Any, inputs: Inputs, kernels: InferenceKernels) -> None:
        self._model, self._kernels = EnsembleModel([model]), kernels
        with kernels:
            self._encoded = self._model.forward_encoder(inputs)
        self._states: list[dict[str, Any]] = [{}]
        sources = inputs["src_tokens"]
        self._rows = torch.arange(len(sources), device=sources.device)[:, None]  # (batch, beams)

    def log_probs(self, tokens: Tensor) -> Tensor:
        with self._kernels:
            found, _ = self._model.forward_decoder(
                tokens.flatten(end_dim=1), self._encoded, self._states
            )
        return found.float().contiguous().unflatten(0, tokens.shape[:2])

    def follow(self, parents: Tensor) -> None:
        self._reorder(self._rows.gather(1, parents))

    def keep(self, rows: list[int]) -> None:
        self._reorder(self._rows[rows])

    def _reorder(self, rows: Tensor) -> None:
        self._model.reorder_incremental_state(self._states, rows.flatten())
        if rows.shape != self._rows.shape:
            self._encoded = self._model.reorder_encoder_out(self._encoded, rows.flatten())
            self._rows = torch.arange(rows.numel(), device=rows.device).view_as(rows)
