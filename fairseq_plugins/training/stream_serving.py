"""Gives a trainer the iterator of its task's stream."""

import weakref
from pathlib import Path

from fairseq import utils

from fairseq_plugins.adapters.trainer_adapter import TrainerAdapter
from fairseq_plugins.config.settings import RunSettings
from fairseq_plugins.data.streaming.mix_report import report_mix
from fairseq_plugins.data.streaming.stream_iterator import Serving, StreamIterator
from fsdp_mt.stream.cutting import BatchLimits


def open_stream(trainer: TrainerAdapter, settings: RunSettings, epoch: int) -> StreamIterator:
    task, data, split = trainer.task, settings.data, trainer.cfg.dataset.train_subset
    task.load_dataset(split)
    source, target = utils.resolve_max_positions(
        task.max_positions(), trainer.model.max_positions(), data.max_tokens
    )
    sizes = data.max_tokens, data.batch_size, data.required_batch_size_multiple
    limits = BatchLimits(*sizes, settings.step.rows, source, target)
    serving = Serving(
        limits=limits,
        seed=settings.step.seed,
        rank=trainer.data_parallel_rank,
        ranks=trainer.data_parallel_world_size,
        update_freq=data.update_freq,
        num_workers=data.num_workers,
        buffer_size=data.data_buffer_size,
    )
    iterator = StreamIterator(task.dataset(split), serving, epoch, trainer.get_num_updates())
    trainer.reset_dummy_batch(iterator.first_batch)
    weakref.finalize(trainer, iterator.close)
    if serving.rank == 0:
        ends = trainer.cfg.optimization
        report_mix(iterator, ends.max_update, ends.max_epoch, file_of_run(settings, "mix", "tsv"))
    return iterator


def file_of_run(settings: RunSettings, name: str, extension: str) -> Path | None:
    """In the save directory. A run that doesn't save has none."""
    saving = settings.checkpoints
    path = Path(saving.save_dir, f"{name}{saving.checkpoint_suffix or ''}.{extension}")
    return None if saving.no_save else path
