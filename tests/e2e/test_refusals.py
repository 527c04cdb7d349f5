"""A command prints its refusal once, and without a traceback."""

from tests.support.commands import REPO, last_line, run
from tests.support.runs import OURS, PLUGIN, SAVERS, flags


def test_all_problems_are_reported_together_without_a_traceback(tmp_path):
    command = flags(tmp_path / "nowhere", tmp_path, PLUGIN, OURS, "--cpu-offload --fp16-adam-stats")
    process = run(f"fairseq-train {command} --distributed-world-size 2", fails=True)
    assert sum(line.startswith("fsdp-mt: ") for line in process.stderr.splitlines()) == 3
    assert "Traceback" not in process.stderr


def test_a_refusal_inside_the_ranks_is_printed_once(data, tmp_path):
    command = flags(data, tmp_path, PLUGIN, OURS, SAVERS, "--encoder-attention-heads 5")
    process = run(f"fairseq-train {command} --distributed-world-size 2", fails=True)
    assert last_line(process).startswith("fsdp-mt: --encoder-embed-dim 16 must be a multiple")
    assert process.stderr.count("fsdp-mt: ") == 1
    assert "Traceback" not in process.stderr


def test_an_unknown_recipe_gets_the_known_ones():
    process = run("fsdp-mt train huge", fails=True)
    names = ", ".join(sorted(path.stem for path in (REPO / "recipes").glob("*.yaml")))
    assert "pipeline, tiny" in names
    assert process.stderr.startswith(f"fsdp-mt: There is no recipe 'huge'. Choose {names}, or ")
