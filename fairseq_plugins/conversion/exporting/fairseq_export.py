"""A folder for stock fairseq: a `transformer` of the task `translation_multi_simple_epoch`."""

import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from fairseq import hub_utils
from fairseq.data import Dictionary

from fairseq_plugins.checkpoints.contents import default_config, model_state
from fairseq_plugins.checkpoints.reading import EXPORTED_MODEL
from fairseq_plugins.checkpoints.stored_languages import (
    LANGUAGE_SETTINGS,
    TOKEN_SETTINGS,
    stored_settings,
)
from fairseq_plugins.config.model_options import MARIAN_OPTIONS
from fairseq_plugins.config.nodes import flag
from fairseq_plugins.conversion.exporting.samples import log_probs
from fairseq_plugins.tasks.task_options import to_stock_args
from fairseq_plugins.tasks.translation import inference_config
from fsdp_mt.corpus.tags import tag_symbol
from fsdp_mt.errors import ExportError
from fsdp_mt.interop.framing import SUBWORD_FILE
from fsdp_mt.interop.model_writer import ModelWriter, Sample
from fsdp_mt.interop.trained_model import TrainedModel
from fsdp_mt.serialization import torch_files

_TASK = "translation_multi_simple_epoch"
_LANGUAGES = "langs.txt"

_INSTRUCTIONS = """\
# A translation model for fairseq

It was trained on {pairs}. From this folder, with fairseq 0.12:

```sh
fairseq-interactive . --path {model} --task {task} -s {source} -t {target} \\
    {flags}
```

The `D-` lines leave pieces that spell a rare character in bytes, like `<0xE2>`, as they are. To
join those, decode the `H-` lines with sentencepiece.

`fsdp-mt translate` and `fsdp-mt evaluate` take this folder too.
{tags}"""

_ON_TAGS = """
The model has these tags of corpora: {symbols}. To use one, start each
line with it and a space.{remark}
"""
_ON_PIECES = """ sentencepiece would split a tag. So leave out `--bpe` and
`--sentencepiece-model`, give lines that are already split into pieces, and join the `H-` lines'
pieces yourself."""


class FairseqWriter(ModelWriter):
    """Its checkpoint holds only tensors and plain values, which torch 2.6+ loads by default."""

    def __init__(self, source: TrainedModel, home: Path) -> None:
        super().__init__(source)
        self._home = home
        self._settings = stored_settings(source.task_state, {})
        is_joined = source.source_symbols == source.target_symbols
        sides = () if is_joined else ("source", "target")
        self._own_dictionaries = {f"{side}_dict": f"{side}_dict.txt" for side in sides}

    def obstacles(self) -> Iterator[str]:
        options, subwords = self.source.options, self.source.subwords
        lacking = [flag(name) for name in MARIAN_OPTIONS if options[name]]
        lacking += ["--activation-fn swish"] * (options["activation_fn"] == "swish")
        if lacking:
            yield f"It has {', '.join(lacking)}, which fairseq's Transformer lacks."
        if subwords and subwords.target_model:
            yield "Its sources and targets have different subword models, and fairseq takes one."
        if self._settings["keep_source_eos"]:
            yield (
                "Its sources end with both </s> and a language token, as mBART-25's do, and "
                f"fairseq's task {_TASK} can't feed that."
            )

    def write(self, folder: Path) -> None:
        source = self.source
        # Stock fairseq ignores the task's state, with which our commands read the folder.
        state = model_state(self._config(), dict(source.weights), dict(source.task_state))
        torch_files.write(state, folder / EXPORTED_MODEL)
        _write_lines(folder / _LANGUAGES, list(source.language_tokens))
        if source.subwords:
            (folder / SUBWORD_FILE).write_bytes(source.subwords.model)

        names = [*self._own_dictionaries.values()] or [
            f"dict.{x}.txt" for x in source.language_tokens
        ]
        _write_dictionary(folder / names[0], source.source_symbols)
        for name in names[1:]:
            if self._own_dictionaries:
                _write_dictionary(folder / name, source.target_symbols)
            else:
                _link(folder / names[0], folder / name)

    def _config(self) -> dict[str, Any]:
        source, pair = self.source, self.source.pairs[0]
        cfg = default_config()
        options = {k: value for k, value in source.options.items() if k not in MARIAN_OPTIONS}
        cfg["model"] = {"_name": "transformer", "arch": "transformer", **options}
        # Only this keeps a post-norm encoder off fairseq's fast path, which crashes on torch 2.
        cfg["model"]["checkpoint_activations"] = not source.options["encoder_normalize_before"]
        task = inference_config(
            data=str(self._home), source_lang=pair.source, target_lang=pair.target
        )
        cfg["task"] = {
            **vars(to_stock_args(task)),
            **{name: self._settings[name] for name in LANGUAGE_SETTINGS},
            **{name: str(self._home / file) for name, file in self._own_dictionaries.items()},
            **{
                name: source.options[name]
                for name in ("max_source_positions", "max_target_positions")
            },
            "_name": _TASK,
            "task": _TASK,
            "left_pad_source": "True",  # the stock task takes these as text
            "left_pad_target": "False",
            "shuffle_instance": False,
        }
        if source.subwords:
            cfg["bpe"] = {
                "_name": "sentencepiece",
                "sentencepiece_model": str(self._home / SUBWORD_FILE),
            }
        return cfg

    def instructions(self) -> str:
        pair = self.source.pairs[0]
        options = {"lang_pairs": str(pair), "lang_dict": _LANGUAGES, **self._own_dictionaries}
        options |= {name: self._settings[name] for name in TOKEN_SETTINGS}
        specs = tuple(self._settings["langtoks"]["main"])
        if specs != (options["encoder_langtok"], "tgt" if options["decoder_langtok"] else None):
            options["langtoks"] = repr({"main": specs})
        if self.source.subwords:
            options |= {"bpe": "sentencepiece", "sentencepiece_model": SUBWORD_FILE}
        flags = [
            flag(name) if value is True else f"{flag(name)} {shlex.quote(value)}"
            for name, value in options.items()
            if value
        ]
        return _INSTRUCTIONS.format(
            **pair._asdict(),
            pairs=self.source.trained_on,
            model=EXPORTED_MODEL,
            task=_TASK,
            tags=self._on_tags(),
            flags=" \\\n    ".join(" ".join(flags[n : n + 3]) for n in range(0, len(flags), 3)),
        )

    def _on_tags(self) -> str:
        symbols = ", ".join(f"`{tag_symbol(name)}`" for name in self.source.tags)
        remark = _ON_PIECES if self.source.subwords else ""
        return _ON_TAGS.format(symbols=symbols, remark=remark) if symbols else ""

    def errors(self, folder: Path, samples: Sequence[Sample]) -> Iterator[torch.Tensor]:
        paths = {name: str(folder / file) for name, file in self._own_dictionaries.items()}
        loaded = hub_utils.from_pretrained(str(folder), EXPORTED_MODEL, **paths)
        task, model = loaded["task"], loaded["models"][0].eval()
        symbols = (task.source_dictionary.symbols, task.target_dictionary.symbols)
        if symbols != (self.source.source_symbols, self.source.target_symbols):
            raise ExportError("The vocabulary has symbols that fairseq's files can't hold.")
        for sample in samples:
            yield log_probs(model, sample.source, sample.target) - sample.log_probs


def _write_dictionary(path: Path, symbols: Sequence[str]) -> None:
    """With the language tokens, so that no order of --langs can change their numbers."""
    _write_lines(path, [f"{symbol} 1" for symbol in symbols[Dictionary().nspecial :]])


def _write_lines(path: Path, lines: Sequence[str]) -> None:
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())


def _link(file: Path, name: Path) -> None:
    """fairseq wants a dictionary for each language, of which there may be hundreds."""
    try:
        os.link(file, name)
    except OSError:  # not every file system has links
        shutil.copyfile(file, name)
