"""`--valid-subset train` under a stock task, which would give both uses one iterator."""

from typing import Any

from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask
from omegaconf import DictConfig

from fairseq_plugins.tasks.valid_on_train import VALID_ON_TRAIN, unsampled_training_set


def set_apart(dataset: DictConfig, task: Any) -> None:
    """Give validation's copy a name of its own, before training loads the same split.

    Args:
        dataset: the config's node, from which fairseq's loop takes the subsets in each epoch.
    """
    train, names = dataset.train_subset, dataset.valid_subset.split(",")
    if train not in names:
        return
    if isinstance(task, TranslationMultiSimpleEpochTask):
        task.datasets[train] = unsampled_training_set(task.data_manager)
    elif train not in task.datasets:  # --combine-val loads only valid
        task.load_dataset(train, combine=True, epoch=1)
    task.datasets[VALID_ON_TRAIN] = task.datasets.pop(train)
    dataset.valid_subset = ",".join(VALID_ON_TRAIN if name == train else name for name in names)
