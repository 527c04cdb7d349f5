"""Runs `fsdp-mt import`, and reads the ids and logits of the model that it makes."""

from unittest import mock

import pytest
import torch

from fairseq_plugins.inference.decoding import DecodingJob
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt_cli.main import main

LONGEST = 12


def model_of(translator):
    (model,) = translator._backend.models
    return model


def fsdp_mt(command):
    main(command.split())


def refusal(command):
    with pytest.raises(SystemExit) as caught:
        fsdp_mt(command)
    return str(caught.value)


@torch.no_grad()
def decode(translator, pair, text):
    """The source's ids and the greedy output, as `translate` makes them."""
    search = {"beam": 1, "max_len_b": LONGEST}
    task, model = translator.task(Pair(*pair)), model_of(translator)
    job = DecodingJob(task, [text], model, search)
    with mock.patch.object(
        model.encoder, "forward_torchscript", wraps=model.encoder.forward_torchscript
    ) as encoder:
        (found,) = job.decode(next(job.batches()), model, torch.device("cpu")).values()
    source = encoder.call_args.args[0]["src_tokens"]
    return source, list(map(task.target_dictionary.index, found.pieces))


@torch.no_grad()
def translate_greedily(translator, lines, pair, tag=None):
    """With the fixed limit of 96 tokens that the tests give the other libraries.

    These small models often never end a sentence, and our own limit would then grow.
    """
    search = {"beam": 1, "max_len_b": 96}
    job, found = DecodingJob(translator.task(pair, tag), lines, model_of(translator), search), {}
    for batch in job.batches():
        found |= job.decode(batch, model_of(translator), torch.device("cpu"))
    return job.lines(found)


@torch.no_grad()
def logits(translator, source, target):
    return model_of(translator)(source, None, target)[0]


def assert_near(actual, expected, what):
    print(f"{what}: {(actual - expected).abs().max():.1e}")
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
