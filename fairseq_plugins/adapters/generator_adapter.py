"""fairseq's generator of alignments, for a search that may not fill its beam."""

from typing import Any

from fairseq.sequence_generator import SequenceGeneratorWithAlignment


class AligningGenerator(SequenceGeneratorWithAlignment):
    """fairseq's expects a full beam of translations, so the last one is repeated for a while."""

    def _prepare_batch_for_alignment(self, sample: Any, hypotheses: list[list[Any]]) -> Any:
        for found in hypotheses:
            found += found[-1:] * (self.beam_size - len(found))
        return super()._prepare_batch_for_alignment(sample, hypotheses)

    def generate(self, *args: Any, **kwargs: Any) -> list[list[Any]]:
        results = super().generate(*args, **kwargs)
        return [list({id(each): each for each in found}.values()) for found in results]
