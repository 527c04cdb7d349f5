"""An override's value is read as its key needs it: text as typed, and mappings in any syntax."""

import json

import pytest
from omegaconf import OmegaConf

from fairseq_plugins.config.overrides import as_text, as_value, choices_of
from fairseq_plugins.launch.recipe_runs import compose_recipe, compose_sweep
from fairseq_plugins.launch.sweeps import run_name
from fairseq_plugins.tasks.task_options import to_stock_args
from fsdp_mt.errors import FsdpMtError, OptionError
from tests.support.commands import RECIPES

TINY = RECIPES / "tiny.yaml"
STOCK_PARTS = """
criterion: {_name: cross_entropy}
optimizer: {_name: adam}
lr_scheduler: {_name: fixed}
"""
LIKE_NUMBERS = ["2026_12_27", "1e3", "007", "1.10", "+5", "true", "FALSE", "no", "nan", "Inf"]
LIKE_SYNTAX = ["[v2]", "[a]b", "{a:1}", "run(1)", "range(1,3)", "a,1_0", "'tis", "it's", "a=b"]
BEYOND_THE_GRAMMAR = ["two  words", "données, 日本語", "é\\", "~/a#b?", r"^(a|b){1,2}\.c"]


@pytest.mark.parametrize("text", LIKE_NUMBERS + LIKE_SYNTAX + BEYOND_THE_GRAMMAR)
def test_text_stays_as_typed(text):
    assert as_text(text) == text


def test_hydras_syntax_for_text_keeps_its_meaning():
    meanings = {
        "null": None,
        "'null'": "null",
        '"a,b"': "a,b",
        r"a\,b\ c": "a,b c",
        "int(1.5)": "1",
    }
    assert {text: as_text(text) for text in meanings} == meanings


@pytest.mark.parametrize(
    "text",
    [
        "{a:{b:[1,null]},c:true,d:é x}",
        "{ a: {b: [1, null]}, 'c': true, d: 'é x' }",
        '{"a": {"b": [1, null]}, "c": true, "d": "\\u00e9 x"}',
        "{'a': {'b': (1, None)}, 'c': True, 'd': 'é x',}",
    ],
)
def test_a_mapping_has_one_value_in_every_syntax(text):
    assert as_value(text) == {"a": {"b": [1, None]}, "c": True, "d": "é x"}


@pytest.mark.slow
def test_every_key_that_takes_text_keeps_it():
    keys = ["task.data", "task.lang_pairs", "task.source_lang", "task.lang_dict", "fsdp.freeze"]
    keys += ["checkpoint.save_dir", "checkpoint.checkpoint_suffix", "common.log_file"]
    keys += ["dataset.valid_subset", "ema.ema_seed_model", "model.encoder_embed_path"]
    for texts in (LIKE_NUMBERS * 2, LIKE_SYNTAX + BEYOND_THE_GRAMMAR):
        typed = dict(zip(keys, texts, strict=False))
        cfg = compose_recipe(TINY, [f"{key}={text}" for key, text in typed.items()])
        assert {key: OmegaConf.select(cfg, key) for key in typed} == typed


@pytest.mark.slow
def test_the_path_of_a_model_to_finetune_stays_as_typed(here):
    with pytest.raises(FsdpMtError, match="2026_12_27"):
        compose_recipe(RECIPES / "finetune.yaml", ["checkpoint.finetune_from_model=2026_12_27"])


@pytest.mark.slow
def test_a_groups_choice_and_a_dataclass_models_text_stay_as_typed(tmp_path):
    (tmp_path / "precision").mkdir()
    (tmp_path / "precision" / "1_6.yaml").write_text("# @package _global_\ncommon: {fp16: true}")
    (tmp_path / "mine.yaml").write_text(f"task: {{_name: language_modeling}}\n{STOCK_PARTS}")
    overrides = ["precision=1_6", "model=transformer_lm", "model.adaptive_softmax_cutoff=1_0"]
    cfg = compose_recipe(tmp_path / "mine.yaml", overrides)
    assert (cfg.common.fp16, cfg.model.adaptive_softmax_cutoff) == (True, "1_0")


def test_each_key_that_takes_a_mapping_takes_one():
    overrides = [
        "task.eval_bleu_args={beam:2}",
        "task.eval_bleu_args.lenpen=0.5",
        'task.sampling_weights={"main:en-de": 0.8}',
        'task.extra_data={"mined": 2026_12_27}',
        "task.extra_data.bt=1e3",
        "task.extra_lang_pairs={mined:'no-en,en-no'}",
        "task.langtoks={mined:[src.mined,null]}",
        "task.langs=[en,no,nan,inf]",
        "checkpoint.optimizer_overrides={lr:1e-3,amsgrad:false}",
        "checkpoint={save_dir:1_0,patience:3}",
        'model={"encoder": {"layers": 1}, "dropout": 0.25}',
    ]
    cfg = compose_recipe(TINY, overrides)
    task = to_stock_args(cfg.task)
    assert task.eval_bleu_args == {"beam": 2, "lenpen": 0.5}
    assert task.sampling_weights == {"main:en-de": 0.8}
    assert task.extra_data == {"mined": "2026_12_27", "bt": "1e3"}
    assert task.extra_lang_pairs == {"mined": "no-en,en-no"}
    assert task.langtoks == {"mined": ["src.mined", None]}
    assert task.langs == ["en", "no", "nan", "inf"]
    saving = cfg.checkpoint
    assert saving.optimizer_overrides == "{'lr': 0.001, 'amsgrad': False}"
    assert (saving.save_dir, saving.patience, saving.no_epoch_checkpoints) == ("1_0", 3, True)
    assert (cfg.model.encoder_layers, cfg.model.decoder_layers, cfg.model.dropout) == (1, 4, 0.25)


@pytest.mark.slow
def test_fairseqs_own_task_gets_its_mapping_as_json(tmp_path):
    (tmp_path / "mine.yaml").write_text(f"task: {{_name: translation}}\n{STOCK_PARTS}")
    search = "task.eval_bleu_args={sampling:true} task.eval_bleu_args.beam=1"
    cfg = compose_recipe(tmp_path / "mine.yaml", f"model=transformer {search}".split())
    assert json.loads(cfg.task.eval_bleu_args) == {"sampling": True, "beam": 1}


@pytest.mark.slow
def test_a_misspelt_key_in_a_nodes_mapping_is_refused():
    with pytest.raises(OptionError, match=r"Did you mean dataset\.max_tokens"):
        compose_recipe(TINY, ["dataset={max_token:9}"])


@pytest.mark.parametrize(
    ("text", "choices"),
    [
        ("1_0, 1e3", ["1_0", "1e3"]),
        ("choice(1_0,true)", ["1_0", "true"]),
        ("range(1,3)", ["1", "2"]),
        ("sort(2,1)", ["1", "2"]),
        ("été,l'hiver,'a,b'", ["été", "l'hiver", "'a,b'"]),
        ('{"a": 1, "b": 2},{"a": 3}', ['{"a": 1, "b": 2}', '{"a": 3}']),
        ("(0.9, 0.98)", ["(0.9, 0.98)"]),
        (r"a\,b", [r"a\,b"]),
    ],
)
def test_a_sweep_has_its_choices_as_typed(text, choices):
    assert [choice.typed for choice in choices_of(f"key={text}")] == [f"key={c}" for c in choices]


@pytest.mark.slow
def test_a_sweep_keeps_its_paths_apart_and_its_numbers_names(here):
    sweep = ["task.data=1_0,10", "optimization.lr=choice(1e-3)"]
    for data, cfg in zip(("1_0", "10"), compose_sweep(TINY, sweep), strict=True):
        assert (cfg.task.data, cfg.optimization.lr) == (data, [0.001])
        name = run_name("tiny", [f"task.data={data}", "optimization.lr=0.001"], sweep)
        assert cfg.checkpoint.save_dir == f"checkpoints/{name}"
