"""Trims a random model of NLLB-600M's size, with XLM-R's subwords, to three languages of NTREX.

python -m benchmarks.finetuning.shrinking --ntrex DIR --out DIR
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

from fairseq_plugins.inference.trained import load_trained, open_trained
from fsdp_mt.interop.framing import SUBWORD_FILE

_FILES = {"eng_Latn": "src.eng", "deu_Latn": "ref.deu", "hin_Deva": "ref.hin"}
_ROWS = 256_206
# A child's peak counts what its parent held at the fork, so a small process stands between.
_MEASURING = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def _fsdp_mt(*words: object) -> int:
    """Run a command and show its output. Returns its peak memory in bytes."""
    command = [sys.executable, "-c", _MEASURING, sys.executable, "-m", "fsdp_mt_cli"]
    start = time.monotonic()
    output = subprocess.check_output([*command, *map(str, words)], text=True)
    *lines, peak = output.splitlines()
    print(*lines, f"({words[0]} took {time.monotonic() - start:.0f} s)", sep="\n")
    return 1024 * int(peak)


def _write_model(folder: Path) -> None:
    """In NLLB's layout, but with mBART-50's tokenizer class, which takes unigram subwords."""
    folder.mkdir(parents=True)
    os.symlink(hf_hub_download("FacebookAI/xlm-roberta-base", SUBWORD_FILE), folder / SUBWORD_FILE)
    tokenizer = transformers.MBart50Tokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"extra_special_tokens": list(_FILES)})
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.M2M100Config(vocab_size=_ROWS)
    transformers.M2M100ForConditionalGeneration(config).save_pretrained(folder)


@torch.no_grad()
def _compare(folders: list[Path], lines: list[str]) -> None:
    (old, large, _), (new, small, _) = (
        load_trained(open_trained(folder / "checkpoint_last.pt", False)) for folder in folders
    )
    assert old.subwords
    assert new.subwords
    splits = old.subwords.encode(lines)
    same = sum(map(list.__eq__, splits, new.subwords.encode(lines)))
    rows = torch.tensor([old.target_dictionary.indices[x] for x in new.target_dictionary.symbols])
    gap = 0.0
    for pieces in splits[:: len(splits) // 9]:
        own = torch.tensor([[*map(new.source_dictionary.index, pieces), 2]])
        expected = large(rows[own], None, rows[own])[0][..., rows]
        gap = max(gap, float((small(own, None, own)[0] - expected).abs().max()))
    print(
        f"{same:,} of {len(lines):,} lines keep their pieces. Logits differ by {gap:.1e} at most."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ntrex", metavar="DIR", type=Path, required=True, help="NTREX-128's text")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="takes about 12 GB")
    args = parser.parse_args()
    out, lines = args.out, []
    _write_model(out / "published")
    for code, name in _FILES.items():
        text = (args.ntrex / f"newstest2019-{name}.txt").read_text(encoding="utf-8")
        (out / f"ntrex.{code}").write_text(text, encoding="utf-8")
        lines += text.splitlines()
    _fsdp_mt("import", out / "published", "--out", out / "large")
    pairs = "--pairs=eng_Latn-deu_Latn,eng_Latn-hin_Deva"
    text = f"--test={out / 'ntrex'}"  # which no filter shortens
    _fsdp_mt("prepare", pairs, text, "--model", out / "large", "--out", out / "data")
    peak = _fsdp_mt("shrink", out / "large", "--data", out / "data", "--out", out / "small")
    size = (out / "large/checkpoint_last.pt").stat().st_size
    print(f"Its peak memory was {peak / 1e9:.2f} GB, which is {peak / size:.2f} times the model.")
    _compare([out / "large", out / "small"], lines)
    for kind in ("fairseq", "hf", "ctranslate2"):
        _fsdp_mt("export", out / "small", "--format", kind, "--out", out / kind)


if __name__ == "__main__":
    main()
