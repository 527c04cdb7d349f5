"""The options that a run must share with the model that it finetunes."""

from collections.abc import Mapping
from typing import Any

from fairseq.models import ARCH_MODEL_REGISTRY
from fairseq.models.transformer import TransformerModelBase

from fairseq_plugins.checkpoints.differences import ARCHITECTURE
from fairseq_plugins.config.model_options import MARIAN_OPTIONS
from fairseq_plugins.config.nodes import flag
from fairseq_plugins.finetuning.base_model import BaseModel
from fairseq_plugins.finetuning.language_tokens import changed_tokens
from fairseq_plugins.models.transformer import FsdpTransformer
from fsdp_mt.errors import OptionError

_POSITIONS = {
    "max_source_positions": "encoder_learned_pos",
    "max_target_positions": "decoder_learned_pos",
}
_ALSO_FIXED = ("decoder_output_dim", "adaptive_input", "adaptive_softmax_cutoff")


def name_of(base: BaseModel) -> str:
    if name := own_architecture(base.options):
        return name
    raise OptionError(
        f"{base.path} is a {base.options.get('_name') or base.options.get('arch')}, and only a "
        "Transformer's options are taken over. Name the architecture, and give its options."
    )


def own_architecture(options: Mapping[str, Any]) -> str | None:
    """The one of ours that runs a model with these options. None if that is no Transformer."""
    name = options.get("_name") or options.get("arch")
    model_class = ARCH_MODEL_REGISTRY.get(name, object)
    if not issubclass(model_class, TransformerModelBase):
        return None
    return str(name) if issubclass(model_class, FsdpTransformer) else "fsdp_transformer"


def architecture_of(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that give the weights their meaning. Dropout and the savers are not of them."""
    return {
        key: value
        for key, value in options.items()
        if (ARCHITECTURE.fullmatch(key) or key in (*_POSITIONS, *_ALSO_FIXED)) and value is not None
    }


def refuse_contradictions(base: BaseModel, given: Mapping[str, Any]) -> None:
    """Untying embeddings is none, and nor is another limit for sinusoidal positions."""
    fixed: dict[str, Any] = dict.fromkeys(MARIAN_OPTIONS, False) | architecture_of(base.options)
    if fixed.get("share_all_embeddings"):
        fixed["share_decoder_input_output_embed"] = True
    changed = [
        (key, given[key], value)
        for key, value in fixed.items()
        if str(given.get(key, value)) != str(value)
        and not (key.startswith("share_") and value)
        and (key not in _POSITIONS or fixed.get(_POSITIONS[key]))
    ]
    if problems := [*changed, *changed_tokens(base, given)]:
        raise OptionError(
            "".join(
                f"{flag(key)} is {now}, but {base.path} has {then}.\n"
                for key, now, then in problems
            )
            + "Leave such options out: finetuning takes them from the model."
        )
