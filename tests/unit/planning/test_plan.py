"""`fsdp-mt plan`. Its agreement with measured peaks is in benchmarks/planner.py."""

import json
import logging
import shlex

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

from fairseq_plugins.launch.recipe_runs import compose_recipe
from fairseq_plugins.planning.planner import make_plan, warn_if_too_large
from fsdp_mt.nn.packing import Packing
from fsdp_mt.planning import machine
from fsdp_mt.planning.memory_model import predict, saved_by_layer
from fsdp_mt_cli.main import main
from tests.support.commands import REPO
from tests.support.runs import OURS, PLUGIN, SAVERS, flags, parse, train
from tests.support.streams import write_folder
from tests.support.toys import toy_task

HUGE = "model=fsdp_transformer_m2m_12b dataset.max_tokens=8192 --vocab-size 128112"


def compose(overrides):
    return compose_recipe(REPO / "recipes" / "tiny.yaml", overrides.split())


@pytest.fixture
def plan(capsys):
    def run(arguments):
        main(["plan", "multi30k", *shlex.split(arguments)])
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in arguments else text

    return run


@pytest.mark.parametrize(
    "overrides",
    [
        "model=fsdp_transformer_m2m_12b",
        "model.share_all_embeddings=false model.decoder_layers=1 model.encoder_embed_dim=64",
        "model.share_all_embeddings=false model.share_decoder_input_output_embed=true",
    ],
)
def test_it_counts_the_models_parameters(overrides):
    cfg = compose(overrides)
    with torch.device("meta"):
        model = toy_task(500).build_model(cfg.model)
    expected = sum(param.numel() for param in model.parameters())
    assert make_plan(cfg, vocabulary=500).model.parameters == expected


@pytest.mark.parametrize("overrides", ["", "model.activation_fn=gelu model.activation_dropout=0.1"])
def test_it_knows_what_the_layers_save_for_backward(overrides):
    cfg = compose(f"model.checkpoint_activations=false model.attention_dropout=0.1 {overrides}")
    plan, model = make_plan(cfg, vocabulary=31), toy_task().build_model(cfg.model)
    x, source = (torch.randn(3 * 32, 128, requires_grad=True) for _ in range(2))
    side = torch.zeros(3, 1, 1, 32), Packing(torch.Size([3, 32]))
    calls = {
        plan.model.encoder: lambda: model.encoder.layers[0](x, *side),
        plan.model.decoder: lambda: model.decoder.layers[0](x, *side, source, *side, None, False),
    }
    shared = {tensor.data_ptr() for tensor in (source, *model.parameters())}
    for stack, call in calls.items():
        saved = []
        with saved_tensors_hooks(saved.append, lambda _: None):
            call()
        sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
        actual = sum(size for address, size in sizes.items() if address not in shared)
        expected = saved_by_layer(plan.model, stack, plan.run) * 3 * 32 * 4
        assert actual == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
def test_the_settings_that_it_names_fit_and_keep_the_update(plan):
    machine = "--ranks 64 --json --device-memory"
    lavish = "model.checkpoint_activations=false distributed_training.cpu_offload=false"
    totals = []
    for gigabytes in (80, 40, 16):
        first = plan(f"{HUGE} {lavish} {machine} {gigabytes}")
        overrides = first["fastest"]["overrides"]
        second = plan(f"{HUGE} {lavish} {machine} {gigabytes} {' '.join(overrides)}")
        assert (first["fits"], second["fits"]) == (gigabytes == 80, True)
        assert second["device"] == first["fastest"]["device"]
        assert second["fastest"]["overrides"] == []
        cfg = compose(f"dataset.max_tokens=8192 {' '.join(overrides)}")
        assert cfg.dataset.max_tokens * cfg.optimization.update_freq[0] == 8192
        totals.append(second["device"]["total"])
    assert totals[0] > totals[1] > totals[2]


def test_hybrid_sharding_takes_the_memory_of_one_group(plan):
    machine = f"{HUGE} --device-memory 80 --json --ranks"
    hybrid, group, full = map(
        plan, (f"{machine} 64 fsdp.shard_group_size=8", f"{machine} 8", f"{machine} 64")
    )
    for place in ("device", "host"):
        assert hybrid[place] == group[place]
    assert hybrid["host"]["adam"] == 8 * full["host"]["adam"]


def test_it_knows_what_each_setting_keeps_on_the_device(plan):
    def device(keeps):
        run = f"{HUGE} precision=bf16 optimization.update_freq=4 --ranks 64 --device-memory 80"
        return plan(f"fsdp.keep_on_device={keeps} {run} --json")["device"]

    none, shards, whole = map(device, ("none", "shards", "whole"))
    assert "kept" not in none
    assert whole["kept"] == pytest.approx(4 * 11.8e9, rel=0.01)
    assert shards["kept"] == pytest.approx(whole["kept"] * 1.5 / 64)
    assert whole["gathered"] > whole["kept"] / 2 > 4 * none["gathered"]


@pytest.mark.parametrize("machine", ["common.cpu=true", "--device-memory 80"])
@pytest.mark.slow
def test_the_workers_of_training_and_of_each_validation_set_count(machine, plan):
    def host(overrides):
        return plan(f"{overrides} {machine} --vocab-size 99 --json")["host"]

    none = host("dataset.num_workers=0")
    one = host("dataset.num_workers=1 dataset.disable_validation=true")
    twelve = host("dataset.num_workers=4 dataset.valid_subset=valid,test")
    assert twelve["total"] - none["total"] == twelve["workers"] == 12 * one["workers"]


def test_gpu_figures_are_marked_and_a_hopeless_case_is_told(plan):
    text = plan(f"{HUGE} --ranks 64 --device-memory 4")
    assert "predictions that have not been checked against a GPU" in text
    assert "No others fit" in text


def test_a_full_checkpoint_counts_against_the_host(plan):
    report = plan(f"{HUGE} --ranks 64 --device-memory 80 --host-memory 10 --json")
    assert not report["fits"]
    assert "distributed_training.use_sharded_state=true" in report["fastest"]["overrides"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Add task.data=DIR or --vocab-size N"),
        ("model=transformer --vocab-size 9", "knows only fsdp_transformer"),
        ("fsdp.shard_group_size=3 --ranks 4 --vocab-size 9", "must divide the number of ranks, 4"),
        ("fsdp.recompute_policy=some --vocab-size 9", "Use all, every:N or selective"),
        ("common.cpu=true --device-memory 9", "CPU ranks have no device memory"),
    ],
)
def test_what_it_cannot_plan_is_refused(arguments, message, plan):
    with pytest.raises(SystemExit, match=message):
        plan(arguments)


def test_train_warns_of_settings_that_will_not_fit(data, tmp_path, monkeypatch, caplog):
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, "--max-tokens 4000000 --max-update 1")
    caplog.set_level(logging.WARNING)
    monkeypatch.setattr(machine, "host_bytes", lambda: 10**11)
    warn_if_too_large(parse(command))
    assert not caplog.text

    monkeypatch.setattr(machine, "host_bytes", lambda: 10**9)
    train(command)
    assert "will probably run out of memory" in caplog.text
    assert "optimization.update_freq=" in caplog.text


@pytest.mark.parametrize(
    "start",
    [
        "model.checkpoint_activations=false fsdp.recompute_policy=selective",
        "model.checkpoint_activations=false fsdp.recompute_policy=all",
        "dataset.max_tokens=null dataset.batch_size=64 optimization.update_freq=4",
    ],
)
@pytest.mark.parametrize("gigabytes", [14, 80])
@pytest.mark.slow
def test_its_overrides_give_the_run_that_it_has_priced(start, gigabytes):
    def planned(*more):
        cfg = compose(" ".join(["model=fsdp_transformer_m2m_12b dataset.max_tokens=8192", *more]))
        return make_plan(cfg, 64, gigabytes * 10**9, vocabulary=128112)

    first = planned(start)
    assert planned(start, *first.overrides(first.fastest())).run == first.fastest()


def test_only_fairseqs_loader_grows_with_the_pairs(tmp_path):
    for name, pairs in (("small", 10), ("large", 100_010)):
        write_folder(tmp_path / name, {"en-de": pairs, "en-fr": pairs})
    cfg = compose("common.cpu=true")

    def loader(folder, name, directions=None):
        cfg.task.update({"data": str(tmp_path / folder), "loader": name, "lang_pairs": directions})
        plan = make_plan(cfg)
        assert plan.model.dictionaries == 1
        return predict(plan.model, plan.run).host["loader"]

    assert loader("large", "fairseq") - loader("small", "fairseq") == 47 * 200_000
    assert loader("large", "fairseq", "de-en") == 47 * 100_010
    assert loader("large", "stream") == loader("small", "stream") > 0
