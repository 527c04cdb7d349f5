"""Untrained checkpoints of `fsdp_translation`, and fairseq's commands that decode, in process."""

import contextlib
import functools
import io
from collections import defaultdict
from unittest import mock

import torch

from tests.support.runs import OURS, PLUGIN, SMALL, parse

PREFIXED = "--encoder-langtok src --decoder-langtok"
REPLACING = f"{PREFIXED} --lang-tok-replacing-bos-eos"


def untrained(data, folder, options=PREFIXED, seed=1):
    """The path of a checkpoint in the folder, with nothing beside it."""
    from fairseq import tasks

    from fairseq_plugins.checkpoints.contents import model_state
    from fairseq_plugins.config.nodes import as_dict

    cfg = parse(f"{data} {PLUGIN} {OURS} {SMALL} --max-tokens 400 --dropout 0.3 {options}")
    task = tasks.setup_task(cfg.task)
    torch.manual_seed(seed)
    weights = task.build_model(cfg.model).state_dict()
    last_norm = [name for name in weights if name.endswith("layer_norm.weight")][-1]
    torch.nn.init.normal_(weights[last_norm])  # or it would repeat its input
    nodes = {name: as_dict(cfg[name]) or None for name in cfg if name != "_name"}
    nodes["model"] = cfg.model
    folder.mkdir(exist_ok=True)
    torch.save(model_state(nodes, weights, task.state_dict()), folder / "model.pt")
    return folder / "model.pt"


def _run(name, parser, data, path, options, text=""):
    """The printed lines by their letter and sentence, and any other lines under None."""
    import fairseq_cli.generate
    import fairseq_cli.interactive

    command = f"{data} {PLUGIN} --cpu --task fsdp_translation --path {path} -s en -t de"
    cfg = parse(f"{command} --max-len-b 12 {options}", parser)
    if name == "generate":
        cfg.dataset.num_workers = 0
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        mock.patch("sys.stdin", io.StringIO(text)),
    ):
        getattr(fairseq_cli, name).main(cfg)
    found = defaultdict(lambda: defaultdict(list))
    for line in out.getvalue().splitlines():
        key, *fields = line.split("\t")
        if fields:
            found[key[0]][int(key[2:])].append(fields)
        else:
            found[None][0].append(line)
    return found


generate = functools.partial(_run, "generate", "get_generation_parser")
interactive = functools.partial(_run, "interactive", "get_interactive_generation_parser")


def texts(found, letter="H"):
    """The first line of that letter for each sentence."""
    return [lines[0][-1] for _, lines in sorted(found[letter].items())]
