"""The data and the flags that the training benchmarks share."""

import argparse
import contextlib
import functools
import itertools
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks.harness.made_up_text import made_up_pairs, write
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.devices import multiplies_natively

US, PEER = "fsdp-mt", "transformers"
PAIRS, LANGUAGES = "en-de,en-fr,en-cs", "cs,de,en,fr"
DROPOUT, ATTENTION_DROPOUT, SMOOTHING, CLIP, LR = 0.3, 0.1, 0.2, 1.0, 1e-4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Without bf16 units, transformers would run on torch's emulation, and lose for that alone.
DTYPE = torch.bfloat16 if multiplies_natively(DEVICE, torch.bfloat16) else torch.float32
# For the benchmarks that run fairseq's whole loop. CPU ranks have no core to spare for workers.
DATA_WORKERS = 4 if DEVICE == "cuda" else 0
OURS = (
    f"--user-dir {Path(__file__).parents[2] / 'fairseq_plugins'} --task fsdp_translation "
    "--arch fsdp_transformer_base --criterion fused_label_smoothed_cross_entropy"
)
STOCK = (
    "--task translation_multi_simple_epoch --arch transformer --encoder-normalize-before "
    "--decoder-normalize-before --criterion label_smoothed_cross_entropy --min-params-to-wrap 0 "
    + ("--fp16" if DEVICE == "cuda" else "--distributed-backend gloo")  # it has no bf16
)


def add_corpus_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--multi30k", metavar="DIR", type=Path, help="its data/task1/raw (default: made-up text)"
    )


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    add_corpus_argument(parser)
    parser.add_argument(
        "--data",
        metavar="DIR",
        type=Path,
        help="keeps the prepared corpus. One that is there already wins over --multi30k",
    )


@contextlib.contextmanager
def data_folders(args: argparse.Namespace) -> Iterator[Callable[[int], Path]]:
    """A function from a vocabulary's size to its data folder. The corpus is prepared only once."""
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (args.data or Path(temporary)).resolve()
        scratch.mkdir(parents=True, exist_ok=True)
        yield functools.partial(prepare, args.multi30k, scratch)


def prepare(multi30k: Path | None, scratch: Path, vocabulary: int) -> Path:
    """A data folder. Beyond its subword model's 8,000 pieces, the vocabulary is unused words."""
    base, folder = scratch / "data", scratch / f"data-{vocabulary}"
    if not base.exists():
        if multi30k is None:
            pairs = list(itertools.islice(made_up_pairs(), 29_000))
            for language in ("de", "fr", "cs"):
                write(scratch / "train", Pair("en", language), iter(pairs), len(pairs))
        command = [sys.executable, "-m", "fsdp_mt_cli", "prepare", "--pairs", PAIRS]
        command += ["--train", f"{multi30k or scratch}/train", "--out", str(base)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    if not folder.exists():
        shutil.copytree(base, folder)
        for path in folder.glob("dict.*.txt"):
            symbols = 4 + path.read_bytes().count(b"\n") + len(LANGUAGES.split(","))
            with path.open("a") as file:
                file.writelines(f"unused{n} 1\n" for n in range(vocabulary - symbols))
    return folder


def vocabulary_size(data: Path) -> int:
    return 4 + (data / "dict.en.txt").read_bytes().count(b"\n") + len(LANGUAGES.split(","))


def flags(data: Path, *more: str) -> str:
    """A sharded run that neither validates nor ends. Later flags win."""
    return (
        f"{data} --lang-pairs {PAIRS} --langs {LANGUAGES} --encoder-langtok src --decoder-langtok "
        f"--share-all-embeddings --dropout {DROPOUT} --attention-dropout {ATTENTION_DROPOUT} "
        f"--label-smoothing {SMOOTHING} --optimizer adam --lr {LR} --clip-norm {CLIP} "
        f"--max-tokens 2048 --ddp-backend fully_sharded --num-workers {DATA_WORKERS} "
        f"--disable-validation --log-format none --save-dir {data}/checkpoints {' '.join(more)}"
    )
