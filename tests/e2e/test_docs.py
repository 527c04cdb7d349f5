"""Runs the examples of the manual, as they stand in its pages, at a small size."""

import contextlib
import io
import json
import logging
import os
import re
import shlex
import shutil
from typing import NamedTuple

import pytest
import torch
from markdown_it import MarkdownIt

from fsdp_mt_cli.main import main
from tests.support import published
from tests.support.commands import BIN, REPO, run
from tests.support.compare import load
from tests.support.runs import STOCK, flags
from tests.support.translating import lively

# These install into the environment, or start this suite. Every other command is run.
NOT_RUN = {
    "README.md": [
        "make demo",
        "make test",
        "make test-quick",
        'pip install "pip<24.1" && pip install .',
    ],
    "docs/tutorial.md": ['pip install "pip<24.1" && pip install ".[ctranslate2]"'],
    "docs/api.md": [],
    "docs/distilling.md": [],
}
ONE_RANK = "common.cpu=true distributed_training.distributed_world_size=1"
SHALLOW = "model.encoder_layers=1 model.decoder_layers=1"


class Step(NamedTuple):
    code: str  # a command or a Python example, as the page has it
    output: str


def blocks(page):
    """The language and the content of each fenced block."""
    tokens = MarkdownIt().parse((REPO / page).read_text(encoding="utf-8"))
    return [(token.info, token.content) for token in tokens if token.type == "fence"]


def commands(block):
    lines = block.replace("\\\n", "").splitlines()
    return [command for line in lines if (command := re.sub(r"(^|\s)#.*", "", line).strip())]


def printed_by(function, *args):
    output = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    with contextlib.redirect_stdout(output):
        function(*args)
    return output.buffer.getvalue().decode()


def run_command(command):
    """Importing torch takes seconds, so only training and shell syntax get a new process."""
    program, *args = shlex.split(command)
    if program == "fsdp-mt" and args[0] != "train" and not set(command) & set("|<>$&;"):
        return printed_by(main, args)
    shell = shlex.join([shutil.which("bash"), "-e", "-o", "pipefail", "-c", command])
    env = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    return run(shell, env=env).stdout


def follow(page, folder, adapt=lambda command: command):
    """Do what the page says, in order. A `text` block must be in the output of the step before."""
    steps, not_run = [], []
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for language, content in blocks(page):
            if language == "sh":
                for command in commands(content):
                    if command in NOT_RUN[page]:
                        not_run.append(command)
                    else:
                        steps.append(Step(command, run_command(adapt(command))))
            elif language == "python":
                steps.append(Step(content, printed_by(exec, content, {})))
            else:
                assert language == "text", f"{page} has a {language!r} block, which nothing runs"
                assert content.strip() in steps[-1].output, steps[-1].code
    assert not_run == NOT_RUN[page]
    return steps


def outputs(steps, words):
    return [step.output for step in steps if words in step.code]


def scores(table):
    """BLEU, chrF, and the same for copying the source, by direction."""
    rows = re.findall(r"^(\w+-\w+)((?: +[\d.]+){4}) ", table, re.MULTILINE)
    return {pair: [float(cell) for cell in cells.split()] for pair, cells in rows}


def updates(save_dir):
    return load(save_dir)["optimizer_history"][-1]["num_updates"]


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """The folder that the tutorial leaves behind, and its steps."""

    def adapt(command):
        return f"{command} {ONE_RANK} {SHALLOW}" if "fsdp-mt train" in command else command

    folder = tmp_path_factory.mktemp("tutorial")
    return folder, follow("docs/tutorial.md", folder, adapt)


def test_the_tutorial_leads_to_a_model_that_translates(tutorial):
    folder, steps = tutorial
    _, resumed = outputs(steps, "fsdp-mt train")
    assert re.search(r"Loaded checkpoint .* @ 200 updates", resumed)
    assert updates(folder / "checkpoints") == 400

    (table,) = outputs(steps, "fsdp-mt evaluate")
    assert scores(table).keys() == {"en-de", "en-fr"}
    for bleu, chrf, copy_bleu, copy_chrf in scores(table).values():
        assert min(bleu, chrf) > 90
        assert max(copy_bleu, copy_chrf) < 20

    (served,) = outputs(steps, "ctranslate2.Translator")
    assert served == "Ein Mann schläft im Sommer am Bahnhof.\nUn homme dort à la gare en été.\n"


def test_the_api_examples_print_what_the_page_shows(tutorial, monkeypatch, caplog):
    folder, _ = tutorial
    # The last example sets up this logger. Both fixtures put it back afterwards.
    monkeypatch.setattr(logging.getLogger("fsdp_mt.trace"), "handlers", [])
    caplog.set_level(logging.NOTSET, logger="fsdp_mt.trace")
    steps = follow("docs/api.md", folder)

    for name in ("checkpoint_wrapper", "FullyShardedDataParallel", "Translator", "FsdpMtError"):
        assert outputs(steps, f"import {name}"), f"no example imports {name}"


def test_the_readme_trains_finetunes_and_exports(tmp_path):
    import ctranslate2

    from fairseq_plugins.translator import Translator

    for seed, (split, size) in enumerate({"train": 60, "valid": 4, "test": 4}.items()):
        lines = published.sentences(size, seed)
        for language, change in {"en": str.lower, "de": str, "fr": str.title}.items():
            text = "".join(f"{change(line)}\n" for line in lines)
            (tmp_path / f"{split}.{language}").write_text(text, encoding="utf-8")
    model = published.save_for_transformers("m2m", tmp_path / "m2m")

    def adapt(command):
        if "fsdp-mt train" in command:
            command += f" {ONE_RANK} optimization.max_update=2 lr_scheduler.warmup_updates=1"
        if "fsdp-mt train tiny" in command:
            command += f" {SHALLOW}"
        return command.replace("MODEL", str(model)).replace("...", flags("data", "stock", STOCK))

    steps = follow("README.md", tmp_path, adapt)

    assert updates(tmp_path / "checkpoints") == 2
    (table,) = outputs(steps, "fsdp-mt evaluate")
    assert scores(table).keys() == {"en-de", "en-fr"}
    (expected,) = Translator(tmp_path / "checkpoints").translate(["A dog runs."], "en-de")
    assert expected
    assert outputs(steps, "fsdp-mt translate") == [f"{expected}\n"]

    # Two small steps have moved the imported weights, and not replaced them.
    name = "decoder.layers.0.fc1.weight"
    base, tuned = (load(tmp_path / folder)["model"][name] for folder in ("base", "tuned"))
    assert 0 < (tuned - base).abs().max() < 1e-3
    served = ctranslate2.Translator(str(tmp_path / "served"))
    assert served.compute_type.startswith("int8")

    assert updates(tmp_path / "stock") == 6


def test_the_readme_names_only_targets_that_make_has():
    targets = re.findall(r"^([\w-]+):", (REPO / "Makefile").read_text(), re.MULTILINE)
    named = [command.split()[1] for command in NOT_RUN["README.md"] if command.startswith("make")]
    assert set(named) <= set(targets)


def fit_with_lightning(example):
    """Each step's gradients, and the numbers of the layers in the order that they ran."""
    import lightning
    import transformers

    config = transformers.MistralConfig(
        vocab_size=40,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        attention_dropout=0.2,
    )
    gradients, calls = [], []

    class Recorder(lightning.Callback):
        def on_fit_start(self, trainer, module):
            for index, layer in enumerate(module.model.model.layers):
                layer.self_attn.register_forward_pre_hook(lambda *_, i=index: calls.append(i))

        def on_before_optimizer_step(self, trainer, module, optimizer):
            gradients.append({name: p.grad.clone() for name, p in module.named_parameters()})

    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(torch.randint(40, (6, 5)), batch_size=3)
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=2, barebones=True, callbacks=[Recorder()]
    )
    trainer.fit(example["LanguageModel"](config), loader)
    return gradients, calls


def test_the_lightning_example_recomputes_and_keeps_the_gradients(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = (code for _, code in blocks("docs/recomputation.md") if "LightningModule" in code)
    example = {}
    exec(code, example)
    gradients, calls = fit_with_lightning(example)
    example["checkpoint_wrapper"] = lambda module: module
    expected, plain_calls = fit_with_lightning(example)

    assert plain_calls == [0, 1] * 2
    assert calls == [0, 1, 1, 0] * 2  # the backward pass replays the last layer first
    assert len(expected) == 2
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)


def test_the_distilling_page_makes_a_student(corpus, prepared, tmp_path):
    shutil.copytree(corpus, tmp_path, dirs_exist_ok=True)
    (tmp_path / "train.en-de.en").rename(tmp_path / "train.en")
    (tmp_path / "teacher").mkdir()
    lively(prepared, tmp_path / "made").rename(tmp_path / "teacher/checkpoint_last.pt")

    def adapt(command):
        short = f"{ONE_RANK} optimization.max_update=2 dataset.num_workers=0"
        more = {"train": short, "prepare": "--keep length_ratio", "translate": "--max-length 9"}
        return f"{command} {more.get(command.split()[1], '')}"

    steps = follow("docs/distilling.md", tmp_path, adapt)
    (log,) = outputs(steps, "train distill")
    assert re.search(r"Before finetuning(.|\n)*The change from finetuning.*\n.*BLEU before", log)
    assert load(tmp_path / "student")["cfg"]["model"]["decoder_layers"] == 1
    assert (tmp_path / "served/model.bin").is_file()


@pytest.mark.parametrize(
    ("model", "size", "rows"), [("NLLB-600M", "418m", 256206), ("M2M-100 1.2B", "1_2b", 128112)]
)
def test_the_table_of_memory_has_the_planners_figures(model, size, rows):
    page = (REPO / "docs/finetuning.md").read_text(encoding="utf-8")
    found = re.findall(rf"^\| {model} \| (\d+) GB .* (\S+) \| (\S+) \|$", page, re.MULTILINE)
    assert [gpu for gpu, *_ in found] == ["8", "16", "24"]
    for gpu, *figures in found:
        command = (
            f"plan finetune model=fsdp_transformer_m2m_{size} model.share_all_embeddings=true "
            f"--vocab-size {rows} precision=bf16 --device-memory {gpu} --json"
        )
        plan = json.loads(printed_by(main, command.split()))
        totals = [plan["fastest"][place]["total"] / 1e9 for place in ("device", "host")]
        assert plan["fits"]
        assert totals[0] <= int(gpu)
        assert [f"{total:.1f}" for total in totals] == figures
