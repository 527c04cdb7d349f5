"""The time and the peak memory of `translate` and `score`, for some lines and ten times as many.

python -m benchmarks.decoding.volume MODEL PREFIX [--lines N]

PREFIX.en and PREFIX.de are parallel text, which is repeated as often as needed.
"""

import argparse
import itertools
import os
import subprocess
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

from benchmarks.decoding.base_model import command, environment
from fsdp_mt.corpus.text import read_lines


def _measure(*args: object) -> tuple[float, float]:
    start = time.perf_counter()
    process = subprocess.Popen(command(*args), env=environment(), stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{process.args!r} has failed.")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", type=Path)
    parser.add_argument("prefix", metavar="PREFIX")
    parser.add_argument("--lines", metavar="N", type=int, default=2000)
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        text, output = Path(scratch, "text"), ("--output", Path(scratch, "out.gz"), "--overwrite")
        commands = {
            "translate": ("--from=en", "--to=de", "--beam=1", f"--input={text}.en"),
            "score": (text, "--pairs=en-de"),
        }
        for (name, flags), count in itertools.product(commands.items(), (1, 10)):
            for language in ("en", "de"):
                lines = itertools.cycle(read_lines(Path(f"{args.prefix}.{language}")))
                content = "".join(f"{x}\n" for x in itertools.islice(lines, count * args.lines))
                Path(f"{text}.{language}").write_text(content, encoding="utf-8")
            rows.append([name, count * args.lines, *_measure(name, args.model, *flags, *output)])
    print(tabulate(rows, ["Command", "Lines", "Seconds", "MB"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
