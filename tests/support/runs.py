"""Runs fairseq's commands inside a test's ranks. This module must not import the plugin.

As a script it is `fairseq-train`, but it appends each update's exact figures to the file $STATS:
fairseq's own log rounds them to three decimals.
"""

import argparse
import contextlib
import copy
import functools
import io
import json
import logging
import os
import shlex
import sys
from unittest import mock

from tests.support.commands import USER_DIR
from tests.support.ranks import rank_and_size

SMALL = (
    "--encoder-layers 2 --decoder-layers 2 --encoder-embed-dim 16 --decoder-embed-dim 16 "
    "--encoder-ffn-embed-dim 24 --decoder-ffn-embed-dim 24 --encoder-attention-heads 2 "
    "--decoder-attention-heads 2"
)
STOCK = (
    "--task translation_multi_simple_epoch --arch transformer --encoder-normalize-before "
    "--decoder-normalize-before --criterion label_smoothed_cross_entropy --optimizer adam"
)
OURS = (
    "--task fsdp_translation --arch fsdp_transformer --optimizer cpu_adam "
    "--criterion fused_label_smoothed_cross_entropy"
)
SAVERS = "--ddp-backend fully_sharded --checkpoint-activations --cpu-offload"
SHARDED = "--use-sharded-state"
PLUGIN = f"--user-dir {USER_DIR}"


def flags(data, save_dir, *more):
    """A small multilingual run on the CPU. Later flags win."""
    return (
        f"{data} --save-dir {save_dir} --cpu {SMALL} --lang-pairs en-de,en-fr --langs en,fr,de "
        "--encoder-langtok src --decoder-langtok --sampling-method temperature --dropout 0 "
        "--share-all-embeddings --label-smoothing 0.1 --lr 0.003 --adam-eps 1e-6 --clip-norm 1.5 "
        "--weight-decay 0.01 --max-tokens 90 --required-batch-size-multiple 1 --num-workers 0 "
        f"--no-epoch-checkpoints --log-format none --max-update 6 {' '.join(more)}"
    )


def preprocess(command):
    from fairseq import options
    from fairseq_cli import preprocess

    preprocess.main(options.get_preprocessing_parser().parse_args(shlex.split(command)))


def parse_flags(command, parser="get_training_parser", **kwargs):
    from fairseq import options

    with mock.patch.object(sys, "argv", ["fairseq", *shlex.split(command)]):
        parser = getattr(options, parser)()  # loads the user dir, and so may patch what follows
        return options.parse_args_and_arch(parser, **kwargs)


def parse(*args):
    """The config that fairseq makes of a command line.

    Hydra takes over a second to compose one, so this fills in an earlier one of the same shape.
    The tests that run the real commands cover fairseq's own conversion.
    """
    given = vars(parse_flags(*args))
    components = ("user_dir", "task", "arch", "optimizer", "criterion", "lr_scheduler")
    shape = [f"--{key.replace('_', '-')} {given[key]}" for key in components if given.get(key)]
    cfg = copy.deepcopy(_compose(" ".join(["nowhere", *shape]), *args[1:]))
    for name in cfg:
        node = cfg[name]
        if isinstance(node, argparse.Namespace):
            vars(node).update(given)
        elif node is not None and not isinstance(node, str):
            prefix = "fsdp_" * (name == "fsdp")
            node.update({key: given[prefix + key] for key in node if prefix + key in given})
    return cfg


def parse_for_this_rank(command):
    """With the rank and the world size that a launcher would fill in."""
    rank, size = rank_and_size()
    return parse(f"{command} --distributed-world-size {size} --distributed-rank {rank}")


@functools.cache
def _compose(*args):
    from fairseq.dataclass import utils

    namespace = parse_flags(*args)
    return utils.convert_namespace_to_omegaconf(namespace)


@contextlib.contextmanager
def recording(report):
    """Call `report` with the exact figures of each update."""
    from fairseq.logging import metrics

    log_scalar, update = metrics.log_scalar, {}

    def record(key, value, *args, **kwargs):
        if key == "gnorm" or (update and key in ("loss", "wpb")):
            update[key] = float(value)
        if len(update) == 3:
            report(dict(update))
            update.clear()
        log_scalar(key, value, *args, **kwargs)

    with mock.patch.object(metrics, "log_scalar", record):
        yield


def train(command):
    """Train on the ranks that run this. Returns each update's loss, gnorm and wpb."""
    from fairseq import checkpoint_utils
    from fairseq_cli import train

    cfg = parse_for_this_rank(command)
    main = train.main
    if cfg.common.user_dir:
        sys.modules["fairseq_plugins.launch.preflight"].check_run(cfg)
        main = functools.partial(
            sys.modules["fairseq_plugins.launch.training_run"].run_training, main
        )
    else:
        for function in (checkpoint_utils.save_checkpoint, train.should_stop_early):
            vars(function).pop("best", None)
    updates = []
    with recording(updates.append):
        main(cfg)
    return updates


def train_and_listen(command):
    """The updates, and the warnings that the plugin has logged."""
    warnings = io.StringIO()
    handler, logger = logging.StreamHandler(warnings), logging.getLogger("fairseq_plugins")
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        return train(command), warnings.getvalue()
    finally:
        logger.removeHandler(handler)


def load_weights(path):
    from fairseq.checkpoint_utils import load_model_ensemble

    (model,), _ = load_model_ensemble([str(path)])
    return model.state_dict()


def without_plugin(function, *args):
    result = function(*args)
    assert "fairseq_plugins" not in sys.modules, "the reference must be stock fairseq"
    return result


def train_with_stock_fsdp(command, as_on_a_gpu):
    import torch

    from benchmarks.harness import stock_on_cpu

    stock_on_cpu.apply()
    to_host = torch.Tensor.clone if as_on_a_gpu else torch.Tensor.cpu
    with mock.patch.object(torch.Tensor, "cpu", to_host):
        return without_plugin(train, command)


def refusal(function, *args):
    """The message of the error that the call ends with."""
    from fsdp_mt.errors import FsdpMtError

    try:
        function(*args)
    except FsdpMtError as error:
        return str(error)
    raise AssertionError("it was not refused")


def append_to_stats(update):
    if rank_and_size()[0] == 0:
        with open(os.environ["STATS"], "a") as file:
            print(json.dumps(update), file=file)


if __name__ in ("__main__", "__mp_main__"):  # spawned ranks import the script under that name
    from fairseq_cli.train import cli_main

    _recording = recording(append_to_stats)
    _recording.__enter__()
    if __name__ == "__main__":
        cli_main()
