"""Holds our layers and savers to transformers, on the published weights of BART.

BART is no translation model, but it has mBART's layers, post-norm, and so OPUS-MT's too.

    python -m benchmarks.finetuning.real_weights --ntrex DIR
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

import fairseq_plugins
from fairseq_plugins.checkpoints.reading import open_checkpoint
from fairseq_plugins.conversion.importing.model_folder import as_checkpoint, build, write_folder
from fsdp_mt.corpus.binary import Binarized, DatasetWriter, dictionary_text
from fsdp_mt.interop.framing import SPECIALS
from fsdp_mt.interop.hf import hf_layout
from fsdp_mt.interop.pretrained_model import PretrainedModel

_FILES = {"en": "newstest2019-src.eng.txt", "de": "newstest2019-ref.deu.txt"}
_SENTENCES = 12
_BETA = 0.9
_SAVERS = (
    "--ddp-backend fully_sharded --distributed-world-size 2 --cpu-offload --optimizer cpu_adam "
    "--checkpoint-activations --offload-activations --keep-on-device whole --row-width 128 "
    "--criterion fused_label_smoothed_cross_entropy --update-freq 8 --max-tokens 256"
)
_ONE_UPDATE = (
    "--max-update 1 --lr 1e-5 --dropout 0 --attention-dropout 0 --activation-dropout 0 --cpu "
    "--disable-validation --no-epoch-checkpoints --num-workers 0 --required-batch-size-multiple 1"
)


def _as_ours(model: Any) -> PretrainedModel:
    """Its last two rows stand in for language tokens, which the task wants and doesn't use."""
    config = model.config.to_dict()
    options = hf_layout.from_hf_config(config | {"model_type": "mbart"})
    options |= {"encoder_normalize_before": False, "decoder_normalize_before": False}
    numbers = range(len(SPECIALS), config["vocab_size"] - 2)
    symbols = [*SPECIALS, *map(str, numbers), "__en__", "__de__"]
    settings = {"langs": ["en", "de"], "encoder_langtok": None, "decoder_langtok": False}
    weights = hf_layout.from_hf_weights(model.state_dict(), config)
    return PretrainedModel(options, weights, symbols, symbols, None, settings, ["en-de"])


def _write_data(folder: Path, symbols: list[str], sides: dict[str, list[list[int]]]) -> None:
    folder.mkdir()
    for code, rows in sides.items():
        (folder / f"dict.{code}.txt").write_text(dictionary_text(symbols))
        tokens, sizes = np.concatenate(rows).astype("<u2"), np.array(list(map(len, rows)))
        for split in ("train", "valid"):  # fairseq loads the second even if it never validates
            writer = DatasetWriter(folder / f"{split}.en-de.{code}", tokens.dtype)
            writer.add(Binarized(tokens, sizes, {}))
            writer.finish()


def _our_gradients(folder: Path) -> dict[str, Tensor]:
    """Those of a real run's only update, which Adam's first moment still holds."""
    command: list[str | Path] = [Path(sys.executable).with_name("fairseq-train"), folder / "data"]
    command += ["--user-dir", Path(fairseq_plugins.__file__).parent, "--save-dir", folder / "run"]
    command += ["--finetune-from-model", folder / "model", *f"{_SAVERS} {_ONE_UPDATE}".split()]
    subprocess.run(command, check=True, stdout=sys.stderr)
    optimizer: Any = open_checkpoint(folder / "run/checkpoint_last.pt").optimizer_state
    return {name: state["exp_avg"] / (1 - _BETA) for name, state in optimizer["state"].items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ntrex", metavar="DIR", type=Path, required=True, help="NTREX-128's text")
    parser.add_argument("--model", default="facebook/bart-large-cnn", help="default: %(default)s")
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(args.model, dtype=torch.float32)
    sides = {
        code: tokenizer((args.ntrex / name).read_text("utf-8").splitlines()[:_SENTENCES]).input_ids
        for code, name in _FILES.items()
    }
    source, target = (tokenizer.pad({"input_ids": x}, return_tensors="pt") for x in sides.values())
    is_real = target["attention_mask"].bool()
    labels = target["input_ids"].where(is_real, -100)
    expected = theirs(**source, labels=labels)
    expected.loss.backward()

    pretrained = _as_ours(theirs)
    checkpoint = as_checkpoint(pretrained)
    inputs = theirs.prepare_decoder_input_ids_from_labels(labels)
    with torch.no_grad():
        found = build(checkpoint, args.model)[1](source["input_ids"], None, inputs)[0][is_real]
        gap, size = (found - expected.logits[is_real]).abs().max(), found.abs().max()
    print(f"Logits of {len(found)} tokens: up to {size:.1f}, and they differ by {gap:.1e} at most.")

    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "model").mkdir()
        write_folder(checkpoint, Path(name) / "model")
        _write_data(Path(name) / "data", pretrained.source_symbols, sides)
        ours = _our_gradients(Path(name))
    gradients = {name: each.grad for name, each in theirs.named_parameters()}
    wanted = hf_layout.from_hf_weights(gradients, theirs.config.to_dict())
    errors = torch.stack([(ours[name] - wanted[name]).norm() for name in ours])
    norms = torch.stack([wanted[name].norm() for name in ours])
    # A key's bias moves all of a query's logits alike, so its gradient is only rounding.
    counted = torch.tensor([not name.endswith("k_proj.bias") for name in ours])
    print(
        f"Gradients of {len(ours)} of {len(gradients)} tensors: the relative error is "
        f"{errors.norm() / norms.norm():.1e} in all, and {(errors / norms)[counted].max():.1e} in "
        "the worst tensor."
    )


if __name__ == "__main__":
    main()
