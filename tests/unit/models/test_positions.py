"""The table of sinusoidal positions, whose address a CUDA graph keeps."""

import weakref

from fsdp_mt.batching.shape import Shape
from tests.support import toys
from tests.support.models import ours, packed


def test_a_table_of_positions_outlives_its_growth_for_a_wider_batch():
    model = ours("--max-source-positions 8")[0]
    captured = weakref.ref(model.encoder.embed_positions.weights)
    model(**packed(toys.batch(5), Shape(2, 64))["net_input"])
    assert len(captured()) < 64 < len(model.encoder.embed_positions.weights)
