"""Folders and files that are given as a model, and are something else."""

import re

import pytest
import torch

from tests.support.imported import refusal

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
COMMANDS = [
    "import {} --out out",
    "translate {} --from en --to de",
    "export {} --format fairseq --out out",
    "prepare --pairs en-de --test text --model {} --out out",
]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(names):
        for name in names.split():
            path = tmp_path / "thing" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("{}")
        return tmp_path / "thing"

    return make


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("adapter_config.json adapter_model.safetensors", "PEFT adapter.*Merge it into its base"),
        ("adapter_config.json config.json model.safetensors tokenizer.json", "PEFT adapter"),
        ("config.json model.bin shared_vocabulary.json", "a model of CTranslate2"),
        ("model.bin shared_vocabulary.txt", "a model of CTranslate2"),
        ("tokenizer.json tokenizer_config.json", "a tokenizer, but no weights"),
        ("config.json tokenizer_config.json", "a tokenizer, but no weights"),
        ("config.json tokenizer.json encoder_model.onnx", "only ONNX weights"),
        ("model.safetensors tokenizer.json", "but no config.json"),
        ("refs/main snapshots/abc/config.json", "such as thing/snapshots/abc"),
        ("checkpoint-500/config.json", "such as thing/checkpoint-500"),
        ("prepared.json spm.model", "is a data folder"),
        ("notes.txt", "neither checkpoint_best.pt nor"),
    ],
)
def test_each_command_says_what_a_folder_is(names, message, folder):
    folder(names)
    for command in COMMANDS:
        assert re.search(message, refusal(command.format("thing"))), command


def test_each_command_names_a_pointer_of_git_lfs(folder):
    (folder("notes.txt") / "model.pt").write_text(POINTER)
    for command in COMMANDS:
        assert "model.pt is only a pointer of Git LFS" in refusal(command.format("thing"))


@pytest.mark.parametrize("name", ["thing", "thing/model.safetensors", "thing/pytorch_model.bin"])
def test_a_model_of_transformers_and_its_files_are_sent_to_import(name, folder):
    torch.save(
        {"weight": torch.ones(1)}, folder("config.json model.safetensors") / "pytorch_model.bin"
    )
    error = refusal(COMMANDS[1].format(name))
    assert "thing is a model of transformers. Run `fsdp-mt import`" in error


def test_a_name_on_the_hub_is_sent_to_import(folder):
    folder("notes.txt")
    assert "on the hub, run `fsdp-mt import`" in refusal(COMMANDS[1].format("someone/tiny"))
    assert "hub" not in refusal(COMMANDS[1].format("thing/missing"))
