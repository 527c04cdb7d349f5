"""A few sentences, and what the source model makes of them."""

import itertools
import random
from collections.abc import Sequence
from typing import Any

import torch

from fairseq_plugins.inference.decoding import DecodingJob
from fairseq_plugins.inference.token_framing import TokenFraming
from fairseq_plugins.tasks.translation import FsdpTranslationTask
from fsdp_mt.interop.model_writer import Sample
from fsdp_mt.interop.trained_model import TrainedModel

# For the tokenizer: digits, marks, scripts, and characters that few vocabularies have.
_TEXTS = (
    "A man in a blue shirt waits for the 9:45 bus.",
    "\u201cCaf\xe9\u201d,  3\xa0\u20ac: \u041c\u0438\u0440 \u6771\u4eac \U0001f99c",
)
_MADE_UP_TEXTS = 3
_WORDS = 8
_LONGEST_TRANSLATION = 16


@torch.no_grad()
def take_samples(source: TrainedModel, task: FsdpTranslationTask, model: Any) -> list[Sample]:
    """A checkpoint holds no text, so some of the sentences are drawn from its vocabulary."""
    draw, words = random.Random(0), source.source_symbols[task.source_dictionary.nspecial :]
    if source.subwords:
        words = list(filter(None, (source.subwords.decode([word]).strip() for word in words[:999])))
    texts = [*_TEXTS, *(" ".join(draw.choices(words, k=_WORDS)) for _ in range(_MADE_UP_TEXTS))]
    pairs = draw.sample(source.pairs, len(source.pairs))
    # Each tag gets a sentence of its own.
    tagged = [*((text, None) for text in texts), *zip(itertools.cycle(texts), source.tags)]

    samples = []
    for (text, tag), pair in zip(tagged, itertools.cycle(pairs)):
        room = model.encoder.max_positions() - 3 - bool(tag)  # for the language token and EOS
        while len(pieces := source.split(text)) > room:
            text = text[:-1].rstrip()
        if not pieces:  # its first character alone is too long
            continue
        search = {"beam": 1, "max_len_b": _LONGEST_TRANSLATION}
        direction = task.for_direction(pair, tag)
        job = DecodingJob(direction, [text], model, search)
        before, after, start = TokenFraming.of(direction)
        (found,) = job.decode(next(job.batches()), model, torch.device("cpu")).values()
        tokens = [*before, *map(task.source_dictionary.index, pieces), *after]
        target = [*start, *map(task.target_dictionary.index, found.pieces)]
        target = target[: model.decoder.max_positions() - 1]
        samples.append(Sample(pair, text, tokens, target, log_probs(model, tokens, target), tag))
    return samples


def log_probs(model: Any, source: Sequence[int], target: Sequence[int]) -> torch.Tensor:
    """Of each token after each of the target's: (target length, vocabulary)."""
    output = model(torch.tensor([source]), torch.tensor([len(source)]), torch.tensor([target]))
    return model.get_normalized_probs(output, log_probs=True)[0]
