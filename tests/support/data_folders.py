"""Runs `fsdp-mt prepare` in this process, and reads what it wrote."""

import json
import zlib

from fairseq.data import Dictionary, data_utils

from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt_cli.main import main


def write(folder, **files):
    for name, lines in files.items():
        (folder / name.replace("_", ".")).write_text("".join(f"{line}\n" for line in lines))


def prepare(folder, *options):
    main(["prepare", "--pairs=en-de", f"--train={folder}/train", f"--out={folder}/out", *options])


def report(folder):
    return json.loads((folder / "out/report.json").read_text())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


def binarized(out, split, language, pair="en-de"):
    dictionary = Dictionary.load(str(out / f"dict.{language}.txt"))
    dataset = data_utils.load_indexed_dataset(str(out / f"{split}.{pair}.{language}"), dictionary)
    subwords = Subwords.load(out / "spm.model")
    assert all(row[-1] == dictionary.eos() for row in dataset)
    return [subwords.decode([dictionary[number] for number in row]) for row in dataset]


def numbered(name, count=3, languages=("en", "de", "fr")):
    return [[f"{code} {name} {n}" for code in languages] for n in range(count)]


def add_command(out, options, **splits):
    """`prepare --add` with tables whose columns are en, de and fr."""
    command = ["prepare", "--add", f"--out={out}", "--workers=1", *options.split()]
    for split, rows in splits.items():
        text = "".join("\t".join(row) + "\n" for row in [["en", "de", "fr"], *rows])
        path = out.parent / f"{zlib.crc32(text.encode())}.tsv"
        path.write_text(text)
        command.append(f"--{split}={path}")
    return command


def add(out, options, **splits):
    main(add_command(out, options, **splits))
