"""What a recipe logs to the screen and to TensorBoard."""

import collections
import json
import shlex
import struct

import pytest
from tensorboardX.proto.event_pb2 import Event

from tests.support.commands import run


def scalars(folder):
    """The last value of each scalar in TensorBoard's event files."""
    found = collections.defaultdict(dict)
    for path in folder.glob("*/events.*"):
        records = path.read_bytes()
        while records:  # a length, its checksum, an event and its checksum
            (size,) = struct.unpack_from("<Q", records)
            for value in Event.FromString(records[12 : 12 + size]).summary.value:
                found[path.parent.name][value.tag] = value.simple_value
            records = records[16 + size :]
    return found


def test_a_recipe_logs_it_all_to_the_screen_and_to_tensorboard(prepared, tmp_path):
    search = "task.eval_bleu_args='" + json.dumps({"beam": 1, "max_len_b": 5}) + "'"
    process = run(
        f"fsdp-mt train tiny task.data={prepared} model.encoder_layers=1 model.decoder_layers=1 "
        "optimization.max_update=2 common.log_interval=2 common.log_format=json common.cpu=true "
        "common.tensorboard_logdir=board distributed_training.distributed_world_size=2 "
        f"task.eval_bleu=true {shlex.quote(search)} "
        "checkpoint.best_checkpoint_metric=chrf checkpoint.maximize_best_checkpoint_metric=true",
        cwd=tmp_path,
    )
    assert "Signature of valid en-fr: BLEU|nrefs:1|case:mixed|eff:no|tok:13a" in process.stdout
    board = scalars(tmp_path / "board")
    for tag, keys in {
        "train_inner": ["wps", "host_gb", "share_en-de", "share_en-fr", "loss_en-de", "loss_en-fr"],
        "valid": ["bleu", "chrf", "bleu_en-de", "chrf_en-fr", "loss_en-de"],
    }.items():
        (line,) = (
            line for line in process.stdout.splitlines() if f"| {tag} |" in line and "{" in line
        )
        printed = {
            k.removeprefix("valid_"): v for k, v in json.loads(line[line.index("{") :]).items()
        }
        for key in keys:
            assert board[tag][key] == pytest.approx(float(printed[key]), rel=1e-5)
    assert 0.1 < board["train_inner"]["host_gb"] < 100
