"""`--loader stream` in whole runs, on real ranks."""

import json
import logging
import resource
from unittest import mock

import pytest
import torch

from tests.support.compare import assert_same_bits, load
from tests.support.ranks import rank_and_size
from tests.support.runs import OURS, PLUGIN, SAVERS, flags, train, train_and_listen
from tests.support.streams import write_folder

STREAM = (PLUGIN, OURS, "--loader stream --dropout 0.1 --encoder-layers 1 --decoder-layers 1")


def train_and_watch(command):
    """Each update's figures, and the ids of this rank's micro-batches in it."""
    from fairseq_plugins.training.trainer import Trainer

    step, seen = Trainer.train_step, []

    def watch(trainer, samples):
        seen.append([sample["id"].tolist() for sample in samples])
        return step(trainer, samples)

    with mock.patch.object(Trainer, "train_step", watch):
        return train(command), seen


def in_order(results):
    """The micro-batches of all ranks, as one process would have them."""
    by_update = zip(*(seen for _, seen in results), strict=True)
    return [batch for own in by_update for turn in zip(*own, strict=True) for batch in turn]


@pytest.mark.parametrize("options", ["", "--row-width 32 --max-tokens 128"])
def test_any_ranks_with_stops_in_between_take_the_same_updates(options, data, ranks, tmp_path):
    def run(folder, size, until, *more):
        layout = f"--update-freq {6 // size} --max-update {until}"
        command = flags(data, tmp_path / folder, *STREAM, options, layout, *more)
        return ranks(size).run(train_and_watch, command)

    whole = run("whole", 1, 9)
    parts = [run("parts", size, until, SAVERS) for size, until in [(3, 2), (1, 4), (2, 9)]]
    assert load(tmp_path / "whole")["extra_state"]["train_iterator"]["epoch"] > 1
    assert [batch for part in parts for batch in in_order(part)] == in_order(whole)
    updates = [update for part in parts for update in part[0][0]]
    assert updates == [pytest.approx(update, rel=1e-4) for update in whole[0][0]]
    torch.testing.assert_close(
        *(load(tmp_path / name)["model"] for name in ("parts", "whole")), rtol=0, atol=1e-4
    )


def test_a_resumed_run_with_sampled_subwords_is_bitwise_identical(prepared, ranks, tmp_path):
    def run(size, folder, until, alpha=0.1):
        options = f"--subword-sampling {alpha} --max-tokens 200 --max-update {until}"
        return ranks(size).run(train, flags(prepared, tmp_path / folder, *STREAM, options))[0]

    whole = run(2, "whole", 5)
    assert run(2, "parts", 2) + run(2, "parts", 5) == whole
    assert_same_bits(tmp_path / "parts", tmp_path / "whole")
    assert run(2, "plain", 1, alpha=0) != whole[:1]


def test_a_run_changes_its_loader_with_a_warning(data, ranks, tmp_path):
    for number, loader in enumerate(["fairseq", "stream", "fairseq"], 1):
        command = flags(data, tmp_path, *STREAM, f"--loader {loader} --max-update {number}")
        updates, warnings = ranks(1).run(train_and_listen, command)[0]
        assert len(updates) == 1
        assert ("of the other loader, so epoch 1 starts again" in warnings) == (number > 1)


def lines_of_a_run(command, open_files):
    """The log's lines, of a run that may open only so many files."""
    import fairseq_plugins  # noqa: F401  (which raises the limit)

    lines, handler, limits = [], logging.Handler(), resource.getrlimit(resource.RLIMIT_NOFILE)
    handler.emit = lambda record: lines.append((record.name, record.getMessage()))
    logging.root.addHandler(handler)
    logging.root.setLevel(logging.INFO)
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, limits[1]))
    try:
        train(command)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        logging.root.removeHandler(handler)
    return lines if rank_and_size()[0] == 0 else None


def test_many_directions_need_few_files_and_short_lines(ranks, tmp_path):
    pairs = [f"l{a}-l{b}" for a in range(18) for b in range(18) if a != b]
    write_folder(tmp_path / "data", dict.fromkeys(pairs, 20))
    write_folder(tmp_path / "data", dict.fromkeys(pairs, 1), "valid")
    options = (
        f"--lang-pairs {','.join(pairs)} --langs {','.join(f'l{n}' for n in range(18))} "
        "--max-tokens 2000 --max-update 4 --log-format json --log-interval 2 "
        "--best-checkpoint-metric loss_l3-l5"
    )
    command = flags(tmp_path / "data", tmp_path / "run", *STREAM, options)
    lines = ranks(1).run(lines_of_a_run, command, 700)[0]

    logged = {name: json.loads(text) for name, text in lines if name in ("train_inner", "valid")}
    assert all(len(values) < 35 for values in logged.values())
    written = (tmp_path / "run/directions.jsonl").read_text().splitlines()
    _, inner, valid = map(json.loads, written)
    assert (inner["num_updates"], valid["tag"]) == (4, "valid")
    assert sum(inner["share"].values()) == pytest.approx(1, abs=1e-3)
    assert set(valid["loss"]) == set(pairs)
    for key, value in {
        "direction_loss_min": min(valid["loss"].values()),
        "direction_loss_max": max(valid["loss"].values()),
        "loss_l3-l5": valid["loss"]["l3-l5"],
    }.items():
        assert float(logged["valid"][f"valid_{key}"]) == pytest.approx(value, abs=1e-3)

    (mix,) = [text for _, text in lines if text.startswith("The mix of 306 sources")]
    assert len(mix.splitlines()) == 9
    rows = [line.split("\t") for line in (tmp_path / "run/mix.tsv").read_text().splitlines()]
    assert [row[:2] for row in rows[1:]] == [[f"main:{pair}", "20"] for pair in pairs]
    read = float(logged["train_inner"]["bsz"]) * 4 / (20 * len(pairs))
    assert float(rows[1][3]) == pytest.approx(read, rel=0.5)


def test_dropped_updates_count_toward_the_stages_until_the_optimizer_is_reset(
    data, ranks, tmp_path
):
    def counted(options):
        ranks(1).run(train, flags(data, tmp_path, *STREAM, "--disable-validation", options))
        return load(tmp_path)["extra_state"]["train_iterator"]["stream"]["updates"]

    fp16 = "--fp16 --fp16-init-scale 131072"
    assert (first := counted(f"{fp16} --max-update 1")) > 1
    assert counted(f"{fp16} --max-update 2") > first
    assert counted("--max-update 1 --reset-optimizer") == 1
