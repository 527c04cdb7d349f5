"""Data that would crash a run, or train it on nonsense, is refused before launch."""

import shutil

import numpy as np
import pytest

from fairseq_plugins.launch.preflight import check_run
from fsdp_mt.corpus import binary
from fsdp_mt.corpus.integrity import FolderCheck
from fsdp_mt.errors import OptionError
from fsdp_mt_cli.main import main
from tests.support.commands import REPO
from tests.support.data_folders import prepare, write
from tests.support.runs import PLUGIN, parse

BIN, IDX = "train.en-de.de.bin", "train.en-de.de.idx"


def check(folder, options="", task="fsdp_translation"):
    model = "--arch fsdp_transformer --optimizer adam --max-tokens 90 --cpu"
    check_run(parse(f"{folder} {PLUGIN} --task {task} {model} {options}"))


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def zero_half(content):
    return content[: len(content) // 2].ljust(len(content), b"\0")


def first_lines(count):
    return lambda content: b"".join(content.splitlines(keepends=True)[:count])


@pytest.fixture(params=["prepared", "data"], ids=["prepare", "fairseq-preprocess"])
def folder(request, tmp_path):
    return shutil.copytree(request.getfixturevalue(request.param), tmp_path / "data")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (BIN, lambda content: content * 2),
        (BIN, lambda content: content[:-2]),
        (BIN, lambda content: b""),
        (BIN, zero_half),
        (BIN, lambda content: bytes(len(content))),
        (BIN, lambda content: np.frombuffer(content, "<u2")[::-1].tobytes()),
        (BIN, lambda content: b"\xff\xff" + content[2:]),
        (BIN, None),
        (IDX, lambda content: content[:-8]),
        (IDX, lambda content: content[:12]),
        (IDX, lambda content: b""),
        (IDX, lambda content: bytes(len(content))),
        (IDX, lambda content: content[:-80] + bytes(8) + content[-72:]),
        (IDX, None),
        ("valid.en-fr.en.bin", zero_half),
        ("dict.de.txt", first_lines(25)),
        ("dict.de.txt", lambda content: content + b"cut"),
        ("dict.de.txt", lambda content: content + b"\xe2\x96"),
        ("dict.de.txt", lambda content: content * 2),
        ("dict.de.txt", None),
    ],
)
def test_a_damaged_file_is_named(name, change, folder):
    edit(folder / name, change) if change else (folder / name).unlink()
    with pytest.raises(OptionError, match=name):
        check(folder)


def test_sides_of_unequal_length_are_refused_in_each_task_and_direction(folder):
    for suffix in ("bin", "idx"):
        shutil.copy(folder / f"valid.en-de.de.{suffix}", folder / f"train.en-de.de.{suffix}")
    for options in [("--lang-pairs de-en",), ("-s en -t de", "translation")]:
        with pytest.raises(OptionError, match=f"sentences, but .*{IDX} has 13"):
            check(folder, *options)


def test_only_the_files_of_the_run_count(folder):
    edit(folder / BIN, zero_half)
    edit(folder / "test.en-fr.fr.bin", zero_half)
    check(folder, "--lang-pairs en-fr")
    extra = f"""--extra-data "{{'bt': '{folder}'}}" --extra-lang-pairs "{{'bt': 'de-en'}}" """
    with pytest.raises(OptionError, match=BIN):
        check(folder, f"--lang-pairs en-fr {extra}")


def test_a_named_dictionary_stands_in_for_the_folders(folder, tmp_path):
    named = (folder / "dict.de.txt").rename(tmp_path / "named.txt")
    check(folder, f"--fixed-dictionary {named}")
    edit(named, first_lines(25))
    with pytest.raises(OptionError, match=r"named\.txt has only 29 symbols"):
        check(folder, f"--target-dict {named}")


def test_a_prepared_folder_knows_what_it_had(prepared, tmp_path):
    folder = shutil.copytree(prepared, tmp_path / "data")
    for path in folder.glob("train.en-fr.*"):
        path.unlink()
    with pytest.raises(OptionError, match=r"train\.en-fr\.en\.idx is missing"):
        check(folder)
    check(folder, "--lang-pairs en-de")
    edit(folder / "dict.de.txt", first_lines(-1))
    with pytest.raises(OptionError, match=r"dict\.de\.txt has \d+ symbols, but was written with"):
        check(folder, "--lang-pairs en-de")


def test_a_lost_direction_is_not_taken_from_its_reverse_if_that_had_other_text(tmp_path):
    lines = {"en": ["a cat", "the dog"], "de": ["eine Katze", "der Hund"]}
    for count, pair in enumerate(("en-de", "de-en"), 1):
        write(tmp_path, **{f"train_{pair}_{code}": text[:count] for code, text in lines.items()})
    write(tmp_path, valid_en=["a dog"], valid_de=["ein Hund"])
    prepare(tmp_path, "--pairs=en-de,de-en", f"--valid={tmp_path}/valid", "--vocab-size=290")
    check(tmp_path / "out")
    for path in (tmp_path / "out").glob("train.de-en.*"):
        path.unlink()
    with pytest.raises(OptionError, match=r"train\.de-en\.de\.idx is missing"):
        check(tmp_path / "out")


def test_a_released_folder_passes():
    assert not list(FolderCheck(REPO / "tests/fixtures/data_format_1", whole=True).problems())


def write_corpus(folder, sentence, count):
    tokens, sizes = np.tile(np.array(sentence, "<u2"), count), np.full(count, len(sentence))
    for language in ("en", "de"):
        (folder / f"dict.{language}.txt").write_text("a 1\nb 1\n")
        writer = binary.DatasetWriter(folder / f"train.en-de.{language}", tokens.dtype)
        writer.add(binary.Binarized(tokens, sizes, {}))
        writer.finish()


def test_another_tools_sentences_may_all_lack_eos(tmp_path):
    write_corpus(tmp_path, [4, 5], 10)
    check(tmp_path, "--valid-subset train")


def test_training_samples_a_large_file_and_doctor_reads_it_whole(tmp_path, monkeypatch, capsys):
    write_corpus(tmp_path, [4, 5, 2], 200_000)
    main(["doctor", f"--data={tmp_path}"])
    assert "no fault" in capsys.readouterr().out

    edit(tmp_path / BIN, lambda content: content[:60_000] + bytes(6) + content[60_006:])
    with pytest.raises(SystemExit, match="Found 1 problem"):
        main(["doctor", f"--data={tmp_path}"])
    assert (
        f"{BIN} is damaged, or doesn't belong to {IDX}: sentence 10,001" in capsys.readouterr().out
    )

    read, sentences = binary.DatasetReader.read, []

    def counted(reader, start, stop):
        sentences.append(stop - start)
        return read(reader, start, stop)

    monkeypatch.setattr(binary.DatasetReader, "read", counted)
    assert not list(FolderCheck(tmp_path).problems())
    assert sum(sentences) <= 2 * 21_000
    edit(tmp_path / BIN, zero_half)
    assert len(list(FolderCheck(tmp_path).problems())) == 1


def swap_first_symbols(content):
    first, second, *rest = content.splitlines(keepends=True)
    return b"".join([second, first, *rest])


def test_a_folder_with_another_vocabulary_is_named(folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    edit(other / "dict.de.txt", lambda content: content.replace(b" 1\n", b" 7\n") + b"more 1\n")
    check(f"{folder}:{other}")

    edit(other / "dict.de.txt", swap_first_symbols)
    extra = f"""--extra-data "{{'bt': '{other}'}}" --extra-lang-pairs "{{'bt': 'de-en'}}" """
    for run in [
        (f"{folder}:{folder}:{other}",),
        (f"{folder}:{other}", f"--fixed-dictionary {folder}/dict.en.txt"),
        (f"{folder}:{other}", "-s en -t de", "translation"),
        (folder, extra),
    ]:
        with pytest.raises(OptionError, match=f"^{other} has another vocabulary .* id 4 is "):
            check(*run)


def test_a_named_dictionary_that_is_not_the_folders_is_warned_of(folder, tmp_path, caplog):
    named = shutil.copy(folder / "dict.de.txt", tmp_path / "named.txt")
    check(folder, f"--fixed-dictionary {named}")
    assert "another vocabulary" not in caplog.text
    edit(named, swap_first_symbols)
    check(folder, f"--fixed-dictionary {named}")
    assert f"{folder} has another vocabulary than {named}" in caplog.text


def test_the_folders_that_have_a_direction_must_come_first(data, tmp_path):
    fewer = shutil.copytree(data, tmp_path / "fewer", ignore=shutil.ignore_patterns("train.en-fr*"))
    check(f"{data}:{data}:{fewer}")
    with pytest.raises(
        OptionError, match=f"{fewer} has no train data for en-fr, though {data} has"
    ):
        check(f"{data}:{fewer}:{data}")


@pytest.mark.parametrize("task", ["fsdp_translation", "translation"])
def test_a_colon_in_a_folders_name_is_explained(task, data, tmp_path):
    (tmp_path / "run_12:30").symlink_to(data)
    with pytest.raises(OptionError, match=r"run_12 does not exist\. A colon separates folders"):
        check(tmp_path / "run_12:30", task=task)
