"""Progress on standard error, if that is a terminal."""

from tqdm import tqdm


def counter(task: str, total: int | None = None) -> tqdm:
    return tqdm(
        desc=task, total=total, unit=" sentences", unit_scale=True, leave=False, disable=None
    )


def status(task: str) -> tqdm:
    """For work that can't tell how far it is."""
    return tqdm(desc=task, bar_format="{desc}", leave=False, disable=None)
