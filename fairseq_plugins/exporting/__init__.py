"""Writes a trained model for another library, and checks what that library makes of it."""

from collections.abc import Sequence
from pathlib import Path

from fairseq_plugins.exporting.averaging import load_average
from fairseq_plugins.exporting.samples import take_samples
from fairseq_plugins.exporting.source import describe
from fairseq_plugins.exporting.stock import FairseqTarget
from fsdp_mt.corpus.draft import drafted
from fsdp_mt.errors import ExportError
from fsdp_mt.interop.source import Source
from fsdp_mt.interop.target import Target, check


def export(
    paths: Sequence[Path], kind: str, out: Path, int8: bool = False, trust: bool = False
) -> str:
    """Write the checkpoints' average to a new folder. Returns what its check has found."""
    task, model, pairs, task_state = load_average(paths, trust)
    source = describe(task, model, pairs, task_state)
    target = _target(kind, source, out, int8)
    if reasons := list(target.obstacles()):
        refusal = f"{paths[0]} can't be exported as {kind}. Choose another --format."
        raise ExportError("\n".join([refusal, *reasons]))
    samples = take_samples(source, task, model)
    with drafted(out, overwrite=False) as (draft, _):
        target.write(draft)
        (draft / "README.md").write_text(target.instructions(), encoding="utf-8")
        model.to("meta")  # the check needs the memory, and only the samples
        source.weights.clear()
        return check(target, draft, samples)


def _target(kind: str, source: Source, out: Path, int8: bool) -> Target:
    """The optional libraries are imported only for their own format."""
    if kind == "hf":
        from fsdp_mt.interop.hf_writer import HfTarget

        return HfTarget(source)
    if kind == "ctranslate2":
        from fsdp_mt.interop.ct2_writer import Ct2Target

        return Ct2Target(source, int8)
    return FairseqTarget(source, out.resolve())
