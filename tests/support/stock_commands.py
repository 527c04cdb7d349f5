"""fairseq's commands with the plugin and a stock task, in the test's own process."""

import contextlib
import io
import re

from tests.support.runs import PLUGIN, SMALL, parse

ONE_UPDATE = (
    f"{PLUGIN} --cpu --optimizer adam --lr 0.001 --batch-size 16 --max-update 1 --num-workers 0 "
    "--no-epoch-checkpoints --log-format none"
)
TRANSFORMER = f"{SMALL} --arch transformer"


def generate(command):
    """The hypotheses of `fairseq-generate`, by their lines' numbers."""
    from fairseq_cli import generate

    short = "--cpu --beam 1 --max-len-b 4 --num-workers 0 --required-batch-size-multiple 1"
    cfg = parse(f"{PLUGIN} {short} {command}", "get_generation_parser")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        generate.main(cfg)
    found = re.findall(r"^H-(\d+)\t\S+\t(.*)$", output.getvalue(), re.MULTILINE)
    assert len(dict(found)) == len(found), "a line was translated twice"
    return {int(number): text for number, text in found}
