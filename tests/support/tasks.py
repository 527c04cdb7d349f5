"""The batches of a task. The top of this module must not import the plugin."""

from tests.support.runs import parse


def batches(command):
    from fairseq import tasks

    task = tasks.setup_task(parse(f"{command} --arch transformer").task)
    task.load_dataset("train")
    iterator = task.get_batch_iterator(task.dataset("train"), max_tokens=100, seed=3)
    return list(iterator.next_epoch_itr())
