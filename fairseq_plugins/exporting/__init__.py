"""Writes a trained model for another library, and checks what that library makes of it."""

from collections.abc import Sequence
from pathlib import Path

from fairseq_plugins.exporting.averaging import load_average
from fairseq_plugins.exporting.samples import take_samples
from fairseq_plugins.exporting.source import describe
from fairseq_plugins.exporting.stock import FairseqTarget
from fsdp_mt.corpus.draft import drafted
from fsdp_mt.errors import ExportError
from fsdp_mt.interop.target import Target, check


def export(paths: Sequence[Path], kind: str, out: Path, trust: bool = False) -> str:
    """Write the checkpoints' average to a new folder. Returns what its check has found."""
    task, model, pairs, task_state = load_average(paths, trust)
    source = describe(task, model, pairs)
    target: Target = FairseqTarget(source, task_state, out.resolve())
    if reasons := list(target.obstacles()):
        raise ExportError("\n".join([f"{paths[0]} can't be exported as {kind}.", *reasons]))
    samples = take_samples(source, task, model)
    with drafted(out, overwrite=False) as (draft, _):
        target.write(draft)
        (draft / "README.md").write_text(target.instructions(), encoding="utf-8")
        return check(target, draft, samples)
