"""Translates with an exported folder as its README says. This module must not import the plugin."""

import contextlib
import io
import os
import re
import shlex
from unittest import mock

import sentencepiece


def instructions(folder):
    return re.search(r"```\w+\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]


@contextlib.contextmanager
def inside(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def with_fairseq(folder, pair, lines):
    """Greedy translations by the README's `fairseq-interactive`, under torch's default loading."""
    from fairseq import options
    from fairseq_cli import interactive

    program, *flags = shlex.split(instructions(folder).replace("\\\n", ""))
    assert program == "fairseq-interactive"
    flags += [f"-s={pair.source}", f"-t={pair.target}", "--beam=1", "--cpu"]
    flags += ["--buffer-size=100", "--batch-size=100", "--max-len-b=96"]
    with (
        inside(folder),
        mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="0"),
        mock.patch("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines))),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        parser = options.get_interactive_generation_parser()
        interactive.main(options.parse_args_and_arch(parser, flags))
    subwords = sentencepiece.SentencePieceProcessor(str(folder / "sentencepiece.bpe.model"))
    found = re.findall(r"^H-\d+\t\S+\t(.*)$", output.getvalue(), re.MULTILINE)
    return [subwords.decode(pieces.split(" ")) for pieces in found]


def with_python(folder, old="", new=""):
    """The names that the README's Python defines, among them `translate`."""
    names = {}
    with inside(folder):
        exec(instructions(folder).replace(old, new), names)
    return names
