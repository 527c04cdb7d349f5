"""A data folder of format 1, as the first release wrote it, still trains and is scored.

That release made it from four training pairs, with
`fsdp-mt prepare --pairs en-de,de-en --train train --valid valid --vocab-size 290`.
"""

import json
import math

from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.scoring.references import find_references, read_sides
from fsdp_mt_cli.main import main
from tests.support.commands import REPO, run

DATA = REPO / "tests/fixtures/data_format_1"
ENGLISH, GERMAN = ["a cat sat", "the dog"], ["eine Katze saß", "der Hund"]


def test_its_references_are_read_in_both_directions():
    texts = {pair: read_sides(text) for pair, text in find_references(DATA, "valid").items()}
    assert texts == {Pair("en", "de"): (ENGLISH, GERMAN), Pair("de", "en"): (GERMAN, ENGLISH)}


def test_it_trains_and_is_evaluated(tmp_path, capsys):
    log = run(
        f"fsdp-mt train tiny task.data={DATA} checkpoint.save_dir={tmp_path} common.cpu=true "
        "distributed_training.distributed_world_size=1 model.encoder_layers=1 "
        "model.decoder_layers=1 optimization.max_update=2 common.log_format=json"
    ).stdout.splitlines()
    epochs = [json.loads(line[line.index("{") :]) for line in log if "| train | {" in line]
    assert [int(epoch["train_num_updates"]) for epoch in epochs] == [1, 2]
    assert all(float(epoch["train_bsz"]) == 8 for epoch in epochs)  # four pairs, in each direction
    assert all(math.isfinite(float(epoch["train_loss"])) for epoch in epochs)

    main(["evaluate", str(tmp_path), f"--data={DATA}", "--split=valid", "--beam=1", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert list(report) == ["en-de", "de-en", "mean"]
    assert not any(report[pair]["zero_shot"] for pair in ("en-de", "de-en"))
