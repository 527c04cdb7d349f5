"""Questions about a config's `model` node, which are answered before any model is built."""

import copy
from argparse import Namespace
from typing import Any

from fairseq.models import ARCH_CONFIG_REGISTRY, ARCH_MODEL_REGISTRY, MODEL_REGISTRY
from fairseq.models.transformer import base_architecture
from omegaconf import DictConfig, OmegaConf

from fairseq_plugins.config.nodes import Node

ROWS_NEED_OUR_MODEL = (
    "--row-width needs layers that keep a row's sentences apart. Use an fsdp_transformer "
    "architecture, or drop the option."
)

# The switches that fairseq's Transformer lacks. A config has them only where they were given.
MARIAN_OPTIONS = {
    "output_bias": "add a bias to the logits",
    "marian_positions": "use Marian's sinusoids, which count from 0 and have other wavelengths",
    "starts_from_pad": "give the decoder the embedding of <pad> as its first input",
}


def is_ours(node: Node) -> bool:
    """Whether it is a node of `fsdp_transformer`, or of a subclass."""
    return issubclass(_model_class(node), MODEL_REGISTRY["fsdp_transformer"])


def is_fairseqs(node: Node) -> bool:
    """Whether the model is one of those in `fairseq.models`."""
    return _model_class(node).__module__.startswith("fairseq.models.")


def _model_class(node: Node) -> type:
    return ARCH_MODEL_REGISTRY.get(getattr(node, "_name", None), object)


def complete_options(node: Namespace | DictConfig) -> dict[str, Any]:
    """All values of one of our nodes. Under plain Hydra, the preset has yet to be applied."""
    if isinstance(node, DictConfig):
        completed = OmegaConf.create(OmegaConf.to_container(node, resolve=True))
        ARCH_CONFIG_REGISTRY[completed._name](completed)
        node = Namespace(**OmegaConf.to_container(completed))
    options = copy.copy(node)
    base_architecture(options)  # which a user's own architecture may have left out
    return vars(options)
