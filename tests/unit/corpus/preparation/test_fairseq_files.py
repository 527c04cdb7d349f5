"""Stock fairseq reads a data folder, and would write the same bytes."""

import sentencepiece
from fairseq import tasks
from fairseq.data import Dictionary, indexed_dataset
from fairseq.options import get_training_parser, parse_args_and_arch

from fsdp_mt.corpus.folder import binarized_pairs, prepared_pairs, raw_files
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.corpus.readers.parallel_text import ParallelText
from fsdp_mt.corpus.subwords import Subwords
from tests.support.data_folders import prepare, report, write


def test_one_set_of_files_serves_both_directions_in_fairseq(prepared, corpus, tmp_path):
    prepare(corpus, "--pairs=en-de,de-en", f"--spm={prepared}/spm.model", f"--out={tmp_path}")
    both = [Pair("en", "de"), Pair("de", "en")]
    assert not list(tmp_path.glob("*.de-en.*"))
    assert prepared_pairs(tmp_path) == both
    assert binarized_pairs(tmp_path, "train") == set(both)

    flags = "--task translation_multi_simple_epoch --arch transformer --lang-pairs en-de,de-en"
    flags += " --max-source-positions 99 --max-target-positions 99"
    task = tasks.setup_task(
        parse_args_and_arch(get_training_parser(), [str(tmp_path), *flags.split()])
    )
    loaded = dict(task.data_manager.load_split_datasets("valid", training=True)[0])
    subwords, symbols = Subwords.load(tmp_path / "spm.model"), task.source_dictionary
    for pair in both:
        dataset = loaded[f"main:{pair}"]
        rows = [(dataset[n]["source"], dataset[n]["target"]) for n in range(len(dataset))]
        texts = [tuple(subwords.decode([symbols[n] for n in side]) for side in row) for row in rows]
        assert texts == list(ParallelText(raw_files(tmp_path, "valid", pair))) != []


def test_a_users_model_gives_the_bytes_that_fairseq_writes(tmp_path, capsys):
    lines = ["the cat sat", "a 🙂🙂 dog Ω", "", "that cat"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat", "a dog"]),
        model_prefix=tmp_path / "own",
        vocab_size=30,
        hard_vocab_limit=False,
        user_defined_symbols="<pad>",
        minloglevel=2,
    )
    write(tmp_path, train_en=["cat"], train_de=["dog"], dev_en=lines, dev_de=lines)
    prepare(tmp_path, f"--valid={tmp_path}/dev", f"--spm={tmp_path}/own.model")
    assert "become <unk>" in capsys.readouterr().out
    assert report(tmp_path)["unknown_characters"]["en"]["commonest"] == {"🙂": 2, "Ω": 1}

    dictionary = Dictionary.load(str(tmp_path / "out/dict.en.txt"))
    builder = indexed_dataset.make_builder(str(tmp_path / "stock.bin"), "mmap", len(dictionary))
    for pieces in Subwords.load(tmp_path / "own.model").encode(lines):
        builder.add_item(dictionary.encode_line(" ".join(pieces), add_if_not_exist=False))
    builder.finalize(str(tmp_path / "stock.idx"))
    for suffix in ("bin", "idx"):
        ours = (tmp_path / f"out/valid.en-de.en.{suffix}").read_bytes()
        assert ours == (tmp_path / f"stock.{suffix}").read_bytes()
