"""The private parts of fairseq's modules."""

from fairseq.models import FairseqIncrementalDecoder
from fairseq.modules import SinusoidalPositionalEmbedding
from torch import Tensor


def like_the_model(table: Tensor, module: SinusoidalPositionalEmbedding) -> Tensor:
    """The table in the model's type and on its device, which a buffer of the module follows."""
    return table.to(module._float_tensor)


def incremental_key(decoder: FairseqIncrementalDecoder, name: str) -> str:
    """The decoder's own key for this name in an incremental state."""
    return decoder._get_full_incremental_state_key(name)
