"""Runs `fsdp-mt import`, and reads the ids and logits of the model that it makes."""

import pytest
import torch

from fairseq_plugins.inference.decoding import DecodingJob
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt_cli.main import main

LONGEST = 12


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
    job = DecodingJob(translator.task(Pair(*pair)), [text], translator._model, search)
    source = job._dataset.collater([job._dataset[0]])["net_input"]["src_tokens"]
    (found,) = job.decode(next(job.batches()), translator._model, torch.device("cpu")).values()
    return source, found


@torch.no_grad()
def translate_greedily(translator, lines, pair, tag=None):
    """With the fixed limit of 96 tokens that the tests give the other libraries.

    These small models often never end a sentence, and our own limit would then grow.
    """
    search = {"beam": 1, "max_len_b": 96}
    job, found = DecodingJob(translator.task(pair, tag), lines, translator._model, search), {}
    for batch in job.batches():
        found |= job.decode(batch, translator._model, torch.device("cpu"))
    return job.lines(found)


@torch.no_grad()
def logits(translator, source, target):
    return translator._model(source, None, target)[0]


def assert_near(actual, expected, what):
    print(f"{what}: {(actual - expected).abs().max():.1e}")
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
