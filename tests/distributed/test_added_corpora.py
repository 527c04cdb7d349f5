"""A resumed run takes up the corpora, languages and tags that `prepare --add` has brought."""

import copy
import shutil
from unittest import mock

import pytest
import torch

from tests.support.checkpoints import read_checkpoint
from tests.support.corpora import add_corpus, streamed
from tests.support.runs import SAVERS, SHARDED, parse, recording, refusal, train

EMBEDDING = "encoder.embed_tokens.weight"
FIRST = ["__de__", "__en__", "__fr__"]


@pytest.fixture(scope="module")
def stages(prepared, tmp_path_factory):
    """The folder after no addition, after one with the language cs, and after one with ar."""
    folders = [prepared]
    for name, pair in (("bt", "cs-en"), ("law", "en-ar")):
        folders.append(shutil.copytree(folders[-1], tmp_path_factory.mktemp(name) / "data"))
        add_corpus(folders[-1], name, pair, "valid")
    return folders


def symbols_of(folder, name="checkpoint_last.pt"):
    symbols = read_checkpoint(folder / name)["task_state"]["source_symbols"]
    return symbols[symbols.index("__de__") :]


def restored_and_trained(command):
    """The whole state before the first update, on rank 0."""
    from fairseq_plugins.training.trainer import Trainer

    step, states = Trainer.train_step, []

    def watch(trainer, samples):
        if not states:
            states.append(copy.deepcopy(trainer.state_dict()))
        return step(trainer, samples)

    with mock.patch.object(Trainer, "train_step", watch):
        assert len(train(command)) == 1
    return states[0]


def tensors_of(state):
    moments = state["last_optimizer_state"]["state"]
    return {
        "weights": state["model"],
        "average": state["extra_state"]["ema"],
        **{key: {n: each[key] for n, each in moments.items()} for key in ("exp_avg", "exp_avg_sq")},
    }


@pytest.mark.parametrize(
    ("first", "second", "is_tied"),
    [
        ((2, f"{SAVERS} {SHARDED}"), (3, SAVERS), True),
        ((2, f"{SAVERS} {SHARDED} --bf16"), (1, "--bf16"), False),
        ((1, "--optimizer adam --fp16 --fp16-init-scale 1"), (2, f"{SAVERS} --fp16"), False),
    ],
)
def test_old_rows_stay_bitwise_and_new_ones_follow(first, second, is_tied, stages, ranks, tmp_path):
    def command(data, *options):
        text = streamed(data, tmp_path, "--store-ema --disable-validation", *options)
        return text if is_tied else text.replace("--share-all-embeddings", "")

    ranks(first[0]).run(train, command(stages[0], first[1], "--max-update 2"))
    before = tensors_of(read_checkpoint(tmp_path / "checkpoint_last.pt"))
    resumed = command(stages[1], second[1], "--tagged-corpora bt --max-update 3")
    after = tensors_of(ranks(second[0]).run(restored_and_trained, resumed)[0])

    assert symbols_of(tmp_path) == [*FIRST, "__cs__", "<tag:bt>"]
    for kind, tensors in before.items():
        assert tensors.keys() == after[kind].keys()
        grown = [name for name in tensors if len(after[kind][name]) != len(tensors[name])]
        assert len(grown) == (1 if is_tied and "exp" in kind else 3)
        for name, old in tensors.items():
            assert torch.equal(after[kind][name][: len(old)], old), (kind, name)
        for old, new in ((tensors[name], after[kind][name][-2:]) for name in grown):
            if kind.startswith("exp"):
                assert kind == "exp_avg_sq" or not new.any()
            else:
                assert torch.equal(new, torch.stack([old[-3:].mean(dim=0), old.mean(dim=0)]))


def resume_from_record(folder, *overrides):
    from fairseq_cli.train import main

    from fairseq_plugins.launch.preflight import check_run
    from fairseq_plugins.launch.recipe_runs import compose_recipe
    from fairseq_plugins.launch.training_run import run_training
    from fairseq_plugins.reporting.run_record import RunRecord

    cfg, updates = compose_recipe(folder / "config.yaml", overrides), []
    check_run(cfg)
    with recording(updates.append):
        run_training(main, cfg, record=RunRecord.of(cfg))
    return updates


def train_with_record(command):
    from fairseq_cli.train import main

    from fairseq_plugins.launch.preflight import check_run
    from fairseq_plugins.launch.training_run import run_training
    from fairseq_plugins.reporting.run_record import RunRecord

    check_run(cfg := parse(f"{command} --distributed-world-size 1"))
    run_training(main, cfg, record=RunRecord.of(cfg))


def test_a_run_takes_up_one_addition_after_another(stages, ranks, tmp_path):
    def run(stage, until, options=""):
        command = streamed(stages[stage], tmp_path, f"--max-update {until}", options)
        ranks(1).run(train_with_record, command)
        return symbols_of(tmp_path)

    assert run(0, 1, "--tagged-corpora main") == (symbols := [*FIRST, "<tag:main>"])
    assert run(1, 2, "--tagged-corpora main") == (symbols := [*symbols, "__cs__"])
    assert run(1, 3, "--tagged-corpora bt") == (symbols := [*symbols, "<tag:bt>"])
    more = (f"task.data={stages[2]}", "task.tagged_corpora=law", "optimization.max_update=4")
    assert len(ranks(1).run(resume_from_record, tmp_path, *more)[0]) == 1
    assert symbols_of(tmp_path) == (symbols := [*symbols, "__ar__", "<tag:law>"])
    assert run(2, 5, "--lang-pairs en-de") == symbols

    directions = read_checkpoint(tmp_path / "checkpoint_last.pt")["task_state"]["directions"]
    assert sorted(directions) == ["cs-en", "en-ar", "en-de", "en-fr"]


def test_the_newest_checkpoint_has_the_ids_if_there_is_no_last(stages, ranks, tmp_path):
    saving = "--no-last-checkpoints --save-interval-updates 1 --lang-tok-style mbart"
    for until, (stage, tags) in enumerate([(0, "main"), (2, "law"), (2, "bt,law")], 1):
        options = f"--max-update {until} --tagged-corpora {tags}"
        ranks(1).run(train, streamed(stages[stage], tmp_path, saving, options))
    symbols = read_checkpoint(tmp_path / "checkpoint_1_3.pt")["task_state"]["target_symbols"]
    assert symbols[-7:] == ["[fr]", "<mask>", "<tag:main>", "[ar]", "[cs]", "<tag:law>", "<tag:bt>"]


@pytest.fixture(scope="module")
def begun(stages, ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("begun")
    ranks(1).run(train, streamed(stages[0], folder, "--max-update 1"))
    return folder


def test_a_finetuning_run_takes_up_an_addition_too(begun, stages, ranks, tmp_path):
    for stage in (1, 2):
        options = f"--finetune-from-model {begun} --tagged-corpora bt --max-update {stage}"
        assert len(ranks(1).run(train, streamed(stages[stage], tmp_path, options))[0]) == 1
    assert symbols_of(tmp_path) == [*FIRST, "__cs__", "<tag:bt>", "__ar__"]


@pytest.mark.parametrize(
    "options",
    [
        "--loader fairseq --langs de,en,fr,cs",
        "--lang-tok-style mbart",
        "--langtoks-specs main,mined",
        "--extra-symbols x",
        "--fixed-dictionary SWAPPED",
        "--fixed-dictionary LONGER",
    ],
)
def test_any_other_change_of_vocabulary_is_refused(options, begun, stages, ranks, tmp_path):
    first, second, *rest = lines = (stages[1] / "dict.en.txt").read_text().splitlines(True)
    (tmp_path / "SWAPPED").write_text("".join([second, first, *rest]))
    (tmp_path / "LONGER").write_text("".join([*lines, *(f"{x} 1\n" for x in [*FIRST, "word"])]))
    command = streamed(stages[1], begun, options.replace("dictionary ", f"dictionary {tmp_path}/"))
    assert "Its source vocabulary" in ranks(1).run(refusal, train, command)[0]


def steps_of_last_rows(command):
    """The RMS step of each of the last rows of the source's embedding, over the learning rate."""
    from fairseq_plugins.training.trainer import Trainer

    step, steps = Trainer.train_step, []

    def watch(trainer, samples):
        rows = trainer.get_model().encoder.embed_tokens.weight.detach()[-3:]
        before, log = rows.clone(), step(trainer, samples)
        steps.append((rows - before) / trainer.get_lr())
        return log

    with mock.patch.object(Trainer, "train_step", watch):
        train(command)
    return torch.stack(steps).square().mean(dim=(0, 2)).sqrt().tolist()


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_new_row_neither_jumps_nor_stands_still(is_tied, stages, ranks, tmp_path):
    """They are a language of targets, one of sources, and a tag. From 0, steps would be above 2."""

    def command(data, more):
        options = "--adam-eps 1e-8 --weight-decay 0 --disable-validation"
        text = streamed(data, tmp_path, options, more)
        return text if is_tied else text.replace("--share-all-embeddings", "")

    ranks(1).run(train, command(stages[0], "--max-update 10"))
    state = read_checkpoint(tmp_path / "checkpoint_last.pt")
    for each in state["last_optimizer_state"]["state"].values():  # as after a long run
        each["exp_avg_sq"] /= 1 - 0.999**10
        each["step"] = 10**5
    torch.save(state, tmp_path / "checkpoint_last.pt")
    resumed = command(stages[2], "--tagged-corpora bt --max-update 20")
    steps = ranks(1).run(steps_of_last_rows, resumed)[0]
    assert all(0.05 < step < 1.5 for step in (steps if is_tied else steps[1:]))  # no source has ar


def test_the_grown_tensors_stay_on_disk(begun):
    from fairseq_plugins.checkpoints.reading import open_checkpoint
    from fairseq_plugins.finetuning.growth import grown
    from fairseq_plugins.finetuning.moments import grown_optimizer
    from fsdp_mt.serialization.stored_tensors import StoredTensor

    checkpoint = open_checkpoint(begun / "checkpoint_last.pt")
    own = checkpoint.task_state
    now = own | {side: [*own[side], "<tag:bt>"] for side in ("source_symbols", "target_symbols")}
    moments = grown_optimizer(checkpoint.optimizer_state, checkpoint, now)["state"][EMBEDDING]
    for tensor in (grown(checkpoint, now).weights[EMBEDDING], moments["exp_avg_sq"]):
        assert isinstance(tensor, StoredTensor)
        across = tensor.part(tensor.numel() - 20, [7]).read()  # the last 16 are new
        assert torch.equal(across, tensor.read().flatten()[-20:-13])
