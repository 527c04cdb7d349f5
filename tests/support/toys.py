"""Batches of random tokens, and a task with a made-up vocabulary."""

import random
from argparse import Namespace

import torch


def batch(seed, vocabulary=31, longest=8):
    rng = random.Random(seed)
    rows = rng.randint(1, 5)

    def words():
        if longest <= 8:
            return rng.randint(1, longest - 1)
        return rng.choice([0, rng.randrange(8), rng.randrange(longest), longest - 1])

    def sentences():
        return [[rng.randrange(4, vocabulary) for _ in range(words())] for _ in range(rows)]

    return collate(sentences(), sentences())


def collate(sources, targets):
    def pad(lines, side):
        tensors = [torch.tensor(line) for line in lines]
        return torch.nn.utils.rnn.pad_sequence(tensors, True, 1, side)

    return {
        "ntokens": sum(len(line) + 1 for line in targets),
        "target": pad([[*line, 2] for line in targets], "right"),
        "net_input": {
            "src_tokens": pad([[*line, 2] for line in sources], "left"),
            "src_lengths": torch.tensor([len(line) + 1 for line in sources]),
            "prev_output_tokens": pad([[2, *line] for line in targets], "right"),
        },
    }


def toy_task(vocabulary=31):
    from fairseq.data import Dictionary
    from fairseq.tasks import FairseqTask

    dictionary = Dictionary()
    for word in range(vocabulary - len(dictionary)):
        dictionary.add_symbol(f"w{word}")
    return type("Toy", (FairseqTask,), dict.fromkeys(_DICTIONARIES, dictionary))(Namespace())


_DICTIONARIES = ("source_dictionary", "target_dictionary")
