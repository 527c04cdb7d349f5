"""The options of `fsdp_translation`: those of `translation_multi_simple_epoch`, as a dataclass."""

import ast
import contextlib
import json
import math
import os
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Optional

from fairseq.dataclass import FairseqDataclass
from fairseq.dataclass.configs import GenerationConfig
from omegaconf import II, DictConfig, OmegaConf

from fairseq_plugins.config.nodes import Node, flag, get_option
from fairseq_plugins.tasks.generating.search_options import search_problems
from fairseq_plugins.tasks.mixing.mix_options import STREAM_OPTIONS, tagged_corpora_of
from fsdp_mt.corpus.folder import binarized_pairs, corpus_folders, data_folders
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import OptionError, suggest


def _option(default: Any, text: str, **metadata: str) -> Any:
    return field(default=default, metadata={"help": text, **metadata})


@dataclass
class FsdpTranslationConfig(FairseqDataclass):
    """A field of type Any takes a flag's text, or a list or mapping from YAML."""

    data: Optional[str] = _option(None, "data folder, or several shards of it joined by ':'")
    lang_pairs: Any = _option(None, "directions, like en-de,en-fr (default: all in the data)")
    source_lang: Optional[str] = _option(None, "language to translate from", argparse_alias="-s")
    target_lang: Optional[str] = _option(None, "language to translate into", argparse_alias="-t")

    langs: Any = _option(None, "all languages, in the order of their tokens")
    lang_dict: Optional[str] = _option(None, "file that lists --langs, one a line")
    source_dict: Optional[str] = _option(None, "dictionary of all source languages")
    target_dict: Optional[str] = _option(None, "dictionary of all target languages")
    fixed_dictionary: Optional[str] = _option(None, "dictionary of all languages")
    extra_symbols: Any = _option(None, "symbols after the dictionary's; set from a checkpoint")

    encoder_langtok: Optional[str] = _option(None, "start sources with the src or tgt token")
    decoder_langtok: bool = _option(False, "start targets with their language's token")
    lang_tok_style: str = _option("multilingual", "multilingual (__de__) or mbart ([de])")
    lang_tok_replacing_bos_eos: bool = _option(False, "put language tokens in place of BOS and EOS")
    keep_source_eos: bool = _option(False, "with that, keep the source's EOS before its token")
    langtoks: Any = _option(None, "tokens by kind of data, like {'mined': ('src.mined', 'tgt')}")
    langtoks_specs: Any = _option("main", "kinds of data that have language tokens of their own")
    keep_inference_langtok: bool = _option(False, "leave language tokens in generated text")
    enable_lang_ids: bool = _option(False, "add language numbers to each batch")

    loader: str = _option("fairseq", "fairseq, or stream for any number of pairs and for corpora")
    corpus_weights: Any = _option(None, "the corpora's shares of the sentences, like main=3,bt=1")
    tagged_corpora: Any = _option(None, "corpora whose sources start with their tag, like bt,law")
    stages: Any = _option(None, 'like [{"updates": 1000, "corpus_weights": {"bt": 1}}, ...]')
    subword_sampling: float = _option(0.0, "alpha for segmenting training text anew; 0 is off")

    sampling_method: str = _option("concat", "concat, uniform, temperature or RoundRobin")
    sampling_temperature: float = _option(1.5, "1 samples by size, and higher values more evenly")
    sampling_weights: Any = _option(None, "weights by corpus, like {'main:en-de': 0.8}")
    sampling_weights_from_file: Optional[str] = _option(None, "JSON file of --sampling-weights")
    virtual_epoch_size: Optional[int] = _option(None, "sentence pairs in an epoch")
    virtual_data_size: Optional[int] = _option(None, "sentence pairs in a pass over all corpora")
    upsample_primary: int = _option(1, "times to repeat train, against train1, train2 and so on")
    extra_data: Any = _option(None, "more folders by kind of data, like {'mined': 'DIR'}")
    extra_lang_pairs: Any = _option(None, "their directions, like {'mined': 'en-de,en-fr'}")
    enable_reservsed_directions_shared_datasets: bool = _option(
        False, "load a corpus once for both of its directions"
    )

    max_source_positions: int = _option(1024, "longest source, in tokens")
    max_target_positions: int = _option(1024, "longest target, in tokens")
    truncate_source: bool = _option(False, "cut longer sources instead of skipping them")
    left_pad_source: Any = _option("True", "pad sources on the left: True or False")
    left_pad_target: Any = _option("False", "pad targets on the left: True or False")
    load_alignments: bool = _option(False, "load word alignments with the data")

    eval_bleu: bool = _option(False, "add each direction's BLEU and chrF to validation")
    eval_bleu_args: Any = _option(None, 'its search, like {"beam": 4, "lenpen": 0.6}')

    seed: int = II("common.seed")
    dataset_impl: Any = II("dataset.dataset_impl")
    train_subset: str = II("dataset.train_subset")
    path: Optional[str] = II("common_eval.path")


# The config in an older checkpoint lacks these.
_LATER_OPTIONS = {
    name: getattr(FsdpTranslationConfig, name)
    for name in ("extra_symbols", "keep_source_eos", "loader", *STREAM_OPTIONS)
}

_CHOICES = {
    "loader": ("fairseq", "stream"),
    "encoder_langtok": (None, "src", "tgt"),
    "lang_tok_style": ("multilingual", "mbart"),
    "sampling_method": ("concat", "uniform", "temperature", "RoundRobin"),
}

# The options of fairseq's search that --eval-bleu-args takes, each with its least value.
_SEARCH = {
    "beam": 1,
    "lenpen": -math.inf,
    "unkpen": -math.inf,
    "unnormalized": False,
    "min_len": 0,
    "max_len_a": 0,
    "max_len_b": 0,
    "match_source_len": False,
    "no_repeat_ngram_size": 0,
    "temperature": 0,
    "sampling": False,
    "sampling_topk": -1,
    "sampling_topp": -1,
    "diverse_beam_groups": -1,
    "diverse_beam_strength": 0,
    "diversity_rate": -1,
}


def to_stock_args(cfg: DictConfig | FsdpTranslationConfig) -> Namespace:
    """The options as the stock task's own parser would have left them."""
    node = cfg if OmegaConf.is_config(cfg) else OmegaConf.structured(cfg)
    given = OmegaConf.to_container(node, resolve=True, enum_to_str=True)
    args = Namespace(**_LATER_OPTIONS | given)
    args.dataset_impl = args.dataset_impl and str(args.dataset_impl)
    for name in ("data", "lang_pairs"):
        setattr(args, name, text_of(getattr(args, name)))
    for name in ("lang_pairs", "langs", "langtoks_specs", "extra_symbols"):
        if isinstance(value := getattr(args, name), str):
            setattr(args, name, names_of(value))
    for name in ("langtoks", "sampling_weights", "extra_data", "extra_lang_pairs"):
        setattr(args, name, _literal(name, getattr(args, name), dict))
    for name in ("left_pad_source", "left_pad_target"):
        setattr(args, name, bool(_literal(name, getattr(args, name), int)))
    for name, choices in _CHOICES.items():
        if getattr(args, name) not in choices:
            raise OptionError(
                f"{flag(name)} can't be {getattr(args, name)!r}. Choose one of "
                f"{', '.join(filter(None, choices))}."
            )
    if args.keep_source_eos and not (args.lang_tok_replacing_bos_eos and args.encoder_langtok):
        raise OptionError(
            "--keep-source-eos needs --lang-tok-replacing-bos-eos and --encoder-langtok."
        )
    for name in ("sampling_temperature", "virtual_epoch_size", "virtual_data_size"):
        if (value := getattr(args, name)) is not None and value <= 0:
            raise OptionError(f"{flag(name)} must be above 0, not {value}.")
    if not 0 <= args.subword_sampling < math.inf:
        raise OptionError(f"--subword-sampling must be at least 0, not {args.subword_sampling}.")
    args.tagged_corpora = tagged_corpora_of(args.tagged_corpora)
    args.eval_bleu_args = search_of(getattr(args, "eval_bleu_args", None))
    return args


def pairs_in_data(args: Namespace) -> list[str]:
    """The directions that have training text for the run's loader, in their order."""
    found: set[Pair] = set()
    for folder in data_folders(args.data):
        corpora = list(corpus_folders(folder).values())
        for files in corpora if args.loader == "stream" else corpora[:1]:
            found.update(filter(files.serves, binarized_pairs(files.path, args.train_subset)))
    return [str(pair) for pair in sorted(found)]


def text_of(value: Any) -> Any:
    """Some options take a file that holds their value."""
    is_file = isinstance(value, str) and os.path.isfile(value)
    return Path(value).read_text(encoding="utf-8").strip() if is_file else value


def names_of(value: Any) -> list[str]:
    """The items of an option that takes a list, or text with commas."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return list(value or ())


def mapping_of(task: Node, name: str) -> dict[str, Any]:
    """An option that takes a mapping, or the text of one."""
    value = get_option(task, name)
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True)
    return _literal(name, value, dict) or {}


def search_of(value: Any) -> dict[str, Any]:
    """`--eval-bleu-args`, checked."""
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True)
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    search = _literal("eval_bleu_args", value, dict) or {}
    for name, given in search.items():
        if name not in _SEARCH:
            raise OptionError(
                f"--eval-bleu-args has no {name!r}.{suggest(str(name), _SEARCH)} It takes "
                f"{', '.join(_SEARCH)}."
            )
        kind = GenerationConfig.__annotations__[name]
        if type(given) not in ((int, float) if kind is float else (kind,)):
            raise OptionError(f"In --eval-bleu-args, {name} takes {kind.__name__}, not {given!r}.")
        if given < _SEARCH[name]:
            raise OptionError(
                f"In --eval-bleu-args, {name} must be at least {_SEARCH[name]}, not {given}."
            )
    if problem := next(search_problems(search, str), None):
        raise OptionError(f"In --eval-bleu-args, {problem}")
    return search


def _literal(name: str, value: Any, kind: type) -> Any:
    try:
        parsed = ast.literal_eval(value) if isinstance(value, str) else value
        if parsed is None or isinstance(parsed, kind):
            return parsed
    except (SyntaxError, ValueError):
        pass
    wanted = "a Python dictionary" if kind is dict else "True or False"
    raise OptionError(f"{flag(name)} takes {wanted}, not {value!r}.")
