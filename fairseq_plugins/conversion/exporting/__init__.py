"""Writes a trained model for another library, and checks what that library makes of it."""

import logging
from collections.abc import Sequence
from pathlib import Path

from fairseq_plugins.conversion.exporting.averaging import load_average
from fairseq_plugins.conversion.exporting.description import describe
from fairseq_plugins.conversion.exporting.fairseq_export import FairseqWriter
from fairseq_plugins.conversion.exporting.samples import take_samples
from fsdp_mt.corpus.draft import drafted
from fsdp_mt.errors import ExportError
from fsdp_mt.interop.model_writer import ModelWriter, check
from fsdp_mt.interop.trained_model import TrainedModel

logger = logging.getLogger(__name__)


def export(
    paths: Sequence[Path],
    kind: str,
    out: Path,
    int8: bool = False,
    trust: bool = False,
    with_src_lang: bool = False,
) -> str:
    """Write the checkpoints' average to a new folder. Returns what its check has found."""
    task, model, pairs, task_state = load_average(paths, trust)
    source = describe(task, model, pairs, task_state)
    target = _target(kind, source, out, int8, with_src_lang)
    if reasons := list(target.obstacles()):
        refusal = f"{paths[0]} can't be exported as {kind}. Choose another --format."
        raise ExportError("\n".join([refusal, *reasons]))
    samples = take_samples(source, task, model)
    with drafted(out, overwrite=False) as (draft, _):
        target.write(draft)
        (draft / "README.md").write_text(target.instructions(), encoding="utf-8")
        model.to("meta")  # the check needs the memory, and only the samples
        source.weights.clear()
        found = check(target, draft, samples)
    for warning in target.warnings():
        logger.warning("WARNING: %s", warning)
    return found


def _target(
    kind: str, source: TrainedModel, out: Path, int8: bool, with_src_lang: bool
) -> ModelWriter:
    """The optional libraries are imported only for their own format."""
    if kind == "hf" and source.options["marian_positions"]:
        from fsdp_mt.interop.marian.marian_writer import MarianWriter

        return MarianWriter(source, with_src_lang)
    if kind == "hf":
        from fsdp_mt.interop.hf.hf_writer import HfWriter

        return HfWriter(source, with_src_lang)
    if kind == "ctranslate2":
        from fsdp_mt.interop.ctranslate2.ct2_writer import Ct2Writer

        return Ct2Writer(source, int8)
    return FairseqWriter(source, out.resolve())
