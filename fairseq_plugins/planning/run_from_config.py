"""Describes a fairseq config's model and run in the planner's terms."""

import functools
import itertools
import os
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from fairseq_plugins.config.checks import policy_problems, step_problems
from fairseq_plugins.config.modes import compute_dtype, fsdp_options, is_sharded, is_streamed
from fairseq_plugins.config.nodes import as_dict
from fairseq_plugins.tasks.data_checks import directions_of
from fsdp_mt.corpus.folder import binarized_pairs, corpus_folders, data_folders
from fsdp_mt.devices import multiplies_natively
from fsdp_mt.errors import DataError, OptionError
from fsdp_mt.planning.run_description import Model, Settings, Stack
from fsdp_mt.stream.stream_sources import find_sources

FUSED_LOSS = "fused_label_smoothed_cross_entropy"


def describe_model(options: dict[str, Any], vocabulary: int | None, task: dict[str, Any]) -> Model:
    sources, targets = _dictionaries(task, "source_dict"), _dictionaries(task, "target_dict")
    count = functools.cache(_vocabulary)  # the two sides usually have the same files

    def stack(side: str, dictionaries: tuple[Path, ...], source_width: int) -> Stack:
        sizes = ("layers", "embed_dim", "ffn_embed_dim", "attention_heads")
        layers, width, hidden, heads = (options[f"{side}_{size}"] for size in sizes)
        words = vocabulary or count(dictionaries)
        return Stack(layers, width, hidden, heads, words, source_width)

    encoder = stack("encoder", sources, 0)
    tied_output = options["share_decoder_input_output_embed"]
    drops_hidden = bool(options.get("activation_dropout") or options.get("relu_dropout"))
    return Model(
        encoder,
        stack("decoder", targets, encoder.width),
        tables=1 if options["share_all_embeddings"] else 2 if tied_output else 3,
        hidden_copies=1 + (str(options["activation_fn"]) != "relu" or drops_hidden),
        dictionaries=len({os.path.getsize(path) for path in (*sources, *targets)}) or 1,
    )


def _dictionaries(task: dict[str, Any], option: str) -> tuple[Path, ...]:
    """Each language has a file, unless an option names one for all."""
    named = task.get("fixed_dictionary") or task.get(option)
    folders = data_folders(task.get("data"))
    own = folders[0].glob("dict.*.txt") if folders else ()
    paths = [Path(named)] if named else own
    return tuple(path for path in paths if path.is_file())


def _vocabulary(paths: tuple[Path, ...]) -> int:
    """Without the language tokens, which are few."""
    if not paths:
        raise OptionError("The vocabulary's size is unknown. Add task.data=DIR or --vocab-size N.")
    return 4 + max(paths, key=os.path.getsize).read_bytes().count(b"\n")


def describe_run(
    cfg: DictConfig, model: dict[str, Any], ranks: int, on_gpu: bool, length: int
) -> Settings:
    distributed, dataset = cfg.distributed_training, cfg.dataset
    options = fsdp_options(cfg)
    policy, group = options.recompute_policy, options.shard_group_size
    if problem := next(itertools.chain(policy_problems(cfg), step_problems(cfg)), None):
        raise OptionError(problem)
    if group is not None and (group < 1 or ranks % group or not is_sharded(cfg)):
        raise OptionError(
            f"fsdp.shard_group_size is {group}, but it needs FSDP and must divide the number of "
            f"ranks, {ranks}. Change or drop it, or give --ranks."
        )
    sizes = [size for size in (dataset.max_tokens, (dataset.batch_size or 0) * length) if size]
    if not sizes:
        raise OptionError("The batch size is not set. Add dataset.max_tokens.")
    dtype, (pairs, sources) = compute_dtype(cfg), _training_text(cfg)
    recomputes = model["checkpoint_activations"] or model["offload_activations"]
    return Settings(
        ranks=ranks,
        on_gpu=on_gpu,
        tokens=min(sizes),
        length=length,
        accumulation=max(cfg.optimization.update_freq),
        itemsize=dtype.itemsize,
        sharded=is_sharded(cfg),
        reshard=not distributed.no_reshard_after_forward,
        offload=distributed.cpu_offload,
        policy=policy or ("all" if recomputes else None),
        offload_activations=model["offload_activations"],
        fused_loss=as_dict(cfg.criterion).get("_name") == FUSED_LOSS,
        ema=cfg.ema.store_ema,
        widens=not multiplies_natively("cuda" if on_gpu else "cpu", dtype),
        shard_group_size=group,
        data_workers=_data_workers(dataset),
        keeps=options.keep_on_device,
        row_width=options.row_width,
        graphed=options.cuda_graph,
        compiled=options.compile_layers,
        streamed=is_streamed(cfg),
        pairs=pairs,
        sources=sources,
    )


def _training_text(cfg: DictConfig) -> tuple[int, int]:
    """The pairs and the sources of the first data folder, in the run's directions."""
    task = as_dict(cfg.task)
    folders = [folder for folder in data_folders(task.get("data"))[:1] if folder.is_dir()]
    split, named = cfg.dataset.train_subset, set(directions_of(cfg.task))
    corpora = [files for folder in folders for files in corpus_folders(folder).values()]
    pairs = {pair for files in corpora for pair in binarized_pairs(files.path, split)}
    pairs |= {pair.reversed() for pair in pairs if named}
    wanted = [pair for pair in pairs if not named or str(pair) in named]
    if is_streamed(cfg):
        return 0, sum(files.serves(pair) for files in corpora for pair in wanted)
    try:
        sources = find_sources(folders, split, wanted)
    except (DataError, OSError):  # another of fairseq's formats, or what training will report
        return 0, 0
    return sum(each.size for each in sources if each.corpus == sources[0].corpus), len(sources)


def _data_workers(dataset: DictConfig) -> int:
    """Each validation subset has its own, which stay until the next validation."""
    subsets = 0 if dataset.disable_validation else len(dataset.valid_subset.split(","))
    return dataset.num_workers * (1 + subsets)
