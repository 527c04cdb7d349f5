"""`fsdp-mt demo`, cut short."""

import json

from fsdp_mt_cli import demo
from fsdp_mt_cli.main import main


def test_a_short_demo_leaves_its_data_model_and_scores(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "_PHRASES", {"train": 300, "valid": 5, "test": 10})
    monkeypatch.setattr(demo, "_UPDATES", 16)
    out = tmp_path / "my demo"
    main(["demo", f"--out={out}"])

    printed = capsys.readouterr().out
    assert "templated phrases" in printed
    assert "update    16 of 16" in printed
    assert len(printed.splitlines()) < 50
    assert "5 FSDP units, 4 recomputed layers" in (out / "train.log").read_text()
    assert (out / "model/checkpoint_best.pt").is_file()
    scores = json.loads((out / "scores.json").read_text())
    assert list(scores) == ["en-de", "en-fr", "en-es", "en-ru", "en-ja", "mean"]
