"""Train a small model on templated phrases, offline, and show what it has learnt."""

import argparse
import contextlib
import json
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from fsdp_mt.corpus.folder import MANIFEST, prepared_pairs, raw_files
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.preparation.prepare_options import FilterOptions, SubwordOptions
from fsdp_mt.corpus.readers.parallel_text import ParallelText
from fsdp_mt.errors import TrainingError
from fsdp_mt_cli.evaluate import score_table

_PHRASES = {"train": 8000, "valid": 100, "test": 200}
_PIECES = 1500
_UPDATES = 800
_BEAM = 2

_OVERRIDES = (
    "common.cpu=true",
    "common.log_format=json",
    "distributed_training.distributed_world_size=2",
    "model.encoder_layers=2",
    "model.decoder_layers=2",
    "model.dropout=0",
    "dataset.max_tokens=500",
    "lr_scheduler=polynomial_decay",
    "optimization.lr=0.004",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", metavar="DIR", type=Path, default=Path("demo"), help="default: demo"
    )


def run(args: argparse.Namespace) -> None:
    data, model = args.out / "data", args.out / "model"
    print(
        "The corpus is templated phrases: dates, measures, relative times, money and lists of\n"
        "countries, rendered from Unicode's CLDR. The model will know nothing else.\n"
    )
    _say(f"1/3 Preparing {_PHRASES['train']:,} phrases from English into five languages")
    if not (data / MANIFEST).is_file():
        _prepare(data)
    _say("2/3 Training on 2 CPU ranks, with FSDP, recomputation and offloaded Adam")
    _train(data, model, args.out / "train.log")
    _say(f"3/3 Translating {_PHRASES['test']} phrases that were not in the training data\n")
    _show_results(data, model, args.out / "scores.json")
    command = Path(sys.argv[0]) if Path(sys.argv[0]).name == "fsdp-mt" else "fsdp-mt"
    print(
        f"\nTry it: echo 'in 25 days' | {shlex.quote(str(command))} translate "
        f"{shlex.quote(str(model))} --from en --to fr"
    )


def _say(text: str) -> None:
    print(text, flush=True)


def _prepare(data: Path) -> None:
    from fsdp_mt.corpus import demo_corpus
    from fsdp_mt.corpus.preparation.build_folder import prepare
    from fsdp_mt.corpus.readers.read_options import ReadOptions

    pairs = [Pair(demo_corpus.SOURCE, target) for target in demo_corpus.TARGETS]
    with tempfile.TemporaryDirectory() as text:
        demo_corpus.write_corpus(Path(text), _PHRASES)
        paths = {split: [f"{text}/{split}"] for split in _PHRASES}
        prepare(ReadOptions(pairs), paths, data, SubwordOptions(size=_PIECES), FilterOptions())


def _train(data: Path, model: Path, log_path: Path) -> None:
    """Run `fsdp-mt train`, which resumes if the demo was run here before."""
    command = [sys.executable, "-m", "fsdp_mt_cli", "train", "tiny", *_OVERRIDES]
    command += [f"optimization.max_update={_UPDATES}", f"lr_scheduler.total_num_update={_UPDATES}"]
    command += [
        f"lr_scheduler.warmup_updates={_UPDATES // 8}",
        f"common.log_interval={_UPDATES // 8}",
    ]
    command += [f"task.data='{data}'", f"checkpoint.save_dir='{model}'"]
    start, line = time.monotonic(), ""
    with (
        log_path.open("a", encoding="utf-8") as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
        ) as training,
        _waiting_after_ctrl_c(training, log),
    ):
        for line in training.stdout or ():
            log.write(line)
            if "| train_inner |" in line:
                stats = json.loads(line[line.index("{") :])
                _say(
                    f"    update {int(stats['num_updates']):>5,} of {_UPDATES:,}"
                    f"   loss {float(stats['loss']):5.2f}   {float(stats['wps']):>6,.0f} tokens/s"
                    f"   {time.monotonic() - start:3.0f} s"
                )
            elif "Loaded checkpoint" in line:
                _say(f"    resuming the run in {model}")
    if training.returncode:
        cause = line.strip().removeprefix("fsdp-mt: ")
        raise TrainingError(f"Training failed; the whole log is in {log_path}.\n{cause}")


@contextlib.contextmanager
def _waiting_after_ctrl_c(training: subprocess.Popen[str], log: TextIO) -> Iterator[None]:
    """The training saves before it ends, and needs a reader for its log until then."""
    try:
        yield
    except KeyboardInterrupt:
        _say("\n    Saving and stopping. The same command resumes the demo.")
        training.terminate()
        log.writelines(training.stdout or ())
        raise


def _show_results(data: Path, model: Path, scores_path: Path) -> None:
    from fairseq_plugins.translator import Translator
    from fsdp_mt.scoring.evaluation import evaluate

    translator = Translator(model)
    for number, pair in enumerate(prepared_pairs(data)):
        examples = list(ParallelText(raw_files(data, "test", pair)))[2 * number : 2 * number + 2]
        outputs = translator.translate([source for source, _ in examples], pair, _BEAM)
        for (source, reference), output in zip(examples, outputs, strict=True):
            correction = "" if output == reference else f"   (should be: {reference})"
            _say(f"    {pair}  {source}  ->  {output}{correction}")

    report = evaluate(translator, data, "test", _BEAM)
    scores_path.write_text(json.dumps(report, indent=2) + "\n")
    print(f"\n{score_table(report)}")
