"""The flags of the commands that run a model, and the loading of that model."""

import argparse
import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from _fsdp_mt_hook.torchrun import end_with_torchrun
from fsdp_mt.errors import FsdpMtError, OptionError
from fsdp_mt.interop.ctranslate2.ct2_manifest import is_ct2_folder
from fsdp_mt.translation.backend import PRECISIONS, Backend, Loading
from fsdp_mt.translation.jobs import Batching
from fsdp_mt.translation.search_options import SearchOptions
from fsdp_mt_cli.arguments import positive

if TYPE_CHECKING:
    from fsdp_mt.distributed.crew import Crew

MODEL_HELP = "a checkpoint, a save directory for its best, or an export for fairseq or CTranslate2"

_SEARCH_FLAGS: dict[str, tuple[str, Any, str]] = {
    "beam": ("N", positive, "default: 5"),
    "length_penalty": ("X", float, "above 1 prefers longer translations (default: 1)"),
    "min_length": ("N", int, "the fewest tokens of a translation"),
    "max_length": ("N", positive, "the most (default: the model's limit)"),
    "max_length_ratio": ("X", float, "the most for each token of the source"),
    "no_repeat_ngram": ("N", int, "no N tokens in a row come twice"),
    "temperature": ("X", float, "for --sampling: below 1 is more cautious (default: 1)"),
    "top_k": ("N", int, "for --sampling: only the N likeliest tokens"),
    "top_p": ("X", float, "for --sampling: only the likeliest tokens that add up to X"),
    "seed": ("N", int, "for --sampling (default: 1)"),
}


def add_models(parser: argparse.ArgumentParser) -> None:
    text = f"{MODEL_HELP}. Several are an ensemble"
    parser.add_argument("models", metavar="MODEL", type=Path, nargs="+", help=text)


def add_search(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("the search")
    group.add_argument("--sampling", action="store_true", help="draw each token at random")
    for name, (metavar, kind, text) in _SEARCH_FLAGS.items():
        group.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, type=kind, help=text)
    group.add_argument(
        "--split-sentences", action="store_true", help="translate each sentence of a line by itself"
    )
    return group


def search_of(args: argparse.Namespace) -> SearchOptions:
    values = {f.name: getattr(args, f.name, None) for f in dataclasses.fields(SearchOptions)}
    given: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
    return SearchOptions(**given)


def add_running(parser: argparse.ArgumentParser) -> None:
    group, usual = parser.add_argument_group("running the model"), Batching()
    group.add_argument("--tag", metavar="NAME", help="give each source the tag of this corpus")
    group.add_argument("--device", metavar="D", help="cpu, cuda or cuda:N (default: a GPU if any)")
    group.add_argument("--precision", choices=PRECISIONS, help="default: fp32, or an export's own")
    group.add_argument("--ranks", metavar="N", type=positive, help="processes that share the work")
    group.add_argument(
        "--shard-weights", action="store_true", help="give each rank only its part of the model"
    )
    group.add_argument(
        "--batch-tokens",
        metavar="N",
        type=positive,
        default=usual.tokens,
        help="source tokens in a batch (default: %(default)s)",
    )
    group.add_argument(
        "--window",
        metavar="N",
        type=positive,
        default=usual.window,
        help="lines that are sorted by length, and saved, together (default: %(default)s)",
    )
    group.add_argument(
        "--trust-checkpoint",
        action="store_true",
        help="load it even if it holds pickled objects, which can run any code",
    )


def batching_of(args: argparse.Namespace) -> Batching:
    return Batching(args.window, args.batch_tokens)


def torchrun_rank(args: argparse.Namespace) -> int | None:
    """None unless this command is meant to join torchrun's ranks.

    A rank of some other job may run it too, and would wait for ever for the others.
    """
    is_launched = {"MASTER_ADDR", "RANK"} <= os.environ.keys()
    if not is_launched or (size := int(os.environ.get("WORLD_SIZE", 1))) == 1:
        return None
    if args.ranks not in (None, 1, size):
        raise OptionError(f"--ranks is {args.ranks}, but torchrun has started {size}. Drop it.")
    is_meant = args.ranks or args.shard_weights or getattr(args, "output", None)
    is_meant = is_meant or getattr(args, "input", None)
    return int(os.environ["RANK"]) if is_meant and args.ranks != 1 else None


@contextlib.contextmanager
def open_backend(paths: Sequence[Path], args: argparse.Namespace) -> Iterator[Backend]:
    """For a process that is alone, or is rank 0."""
    loading, ranks = _loading(paths, args), args.ranks or 1
    if any(map(is_ct2_folder, paths)):
        from fsdp_mt.interop.ctranslate2.ct2_backend import Ct2Backend

        yield Ct2Backend(paths, loading, ranks)
        return
    is_launched = torchrun_rank(args) is not None
    if loading.shards and ranks == 1 and not is_launched:
        raise OptionError("--shard-weights needs several ranks. Add --ranks N, or use torchrun.")
    from fsdp_mt.distributed.crew import Crew
    from fsdp_mt.host.local_crew import local_crew

    with contextlib.ExitStack() as stack:
        crew = Crew()
        if is_launched:
            crew = stack.enter_context(_join_torchrun())
        elif ranks > 1:
            crew = stack.enter_context(local_crew(ranks, functools.partial(_serve, paths, loading)))
        yield _torch_backend(paths, loading, crew)
        if is_launched:
            crew.dismiss()


def serve_rank_0(paths: Sequence[Path], args: argparse.Namespace) -> NoReturn:
    """For torchrun's other ranks. They leave all errors to rank 0, and torchrun then ends them."""
    with contextlib.suppress(FsdpMtError, OSError):
        loading = _loading(paths, args)
        with _join_torchrun() as crew:
            _serve(paths, loading, crew)
    sys.exit()


def _join_torchrun() -> contextlib.AbstractContextManager["Crew"]:
    from fsdp_mt.distributed.crew import Crew

    end_with_torchrun()
    return Crew.of_torchrun().joined()


def _loading(paths: Sequence[Path], args: argparse.Namespace) -> Loading:
    if any(map(is_ct2_folder, paths)) and torchrun_rank(args) is not None:
        raise OptionError("CTranslate2 starts its own workers. Use --ranks without torchrun.")
    return Loading(args.device, args.precision, args.shard_weights, args.trust_checkpoint)


def _torch_backend(paths: Sequence[Path], loading: Loading, crew: "Crew") -> Any:
    from _fsdp_mt_hook import deprecations

    deprecations.hide()  # a spawned rank has not been through `main`
    from fairseq_plugins.inference.torch_backend import TorchBackend
    from fsdp_mt.devices import limit_kernel_caches

    limit_kernel_caches()
    return TorchBackend(paths, loading, crew)


def _serve(paths: Sequence[Path], loading: Loading, crew: "Crew") -> None:
    _torch_backend(paths, loading, crew).serve()
