"""Further corpora for a copy of the `prepared` folder. This module must not import the plugin."""

import random

from tests.support.runs import OURS, PLUGIN, flags

_INITIALS = {"en": "e", "de": "d"}


def add_corpus(folder, name, pair, *splits):
    """As `prepare --add` adds 120 made-up pairs, and 7 for each of the other `splits`."""
    from fsdp_mt_cli.main import main

    rng, options = random.Random(name), []
    for split, size in {"train": 120, **dict.fromkeys(splits, 7)}.items():
        rows = [rng.choices(range(20), k=rng.randint(3, 8)) for _ in range(size)]
        for language in pair.split("-"):
            initial = _INITIALS.get(language, "f")
            text = "".join(" ".join(f"{initial}{word}" for word in row) + "\n" for row in rows)
            (folder.parent / f"{name}-{split}.{language}").write_text(text)
        options.append(f"--{split}={folder.parent}/{name}-{split}")
    options += [f"--pairs={pair}", f"--corpus={name}", f"--out={folder}", "--workers=1"]
    main(["prepare", "--add", *options])


def streamed(data, save_dir, *more):
    """A run on the stream that takes its directions and its languages from the data."""
    small = "--loader stream --encoder-layers 1 --decoder-layers 1 --max-tokens 200"
    command = flags(data, save_dir, PLUGIN, OURS, small, *more)
    return command.replace("--lang-pairs en-de,en-fr --langs en,fr,de", "", 1)
