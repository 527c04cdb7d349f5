"""What a pipe checks of its stages' tensors, and how its threads take turns."""

import gc
import itertools
import threading
import time
import weakref
from unittest import mock

import pytest
import torch

from fsdp_mt.errors import PipelineError
from fsdp_mt.pipeline.pipe import CheckedPipe, Spec, Stage
from tests.support.pipelines import EVERY_LAYER, batch, pipeline


@pytest.mark.parametrize(
    ("damage", "found"),
    [
        (lambda x: x[:-1], r"\(1, 5, 16\) in torch.float32"),
        (lambda x: x.bfloat16(), r"\(1, 6, 16\) in torch.bfloat16"),
    ],
)
def test_a_wrong_tensor_is_named_with_its_stage_and_micro_batch(damage, found):
    trainer, calls = pipeline("--pipeline-balance 2,1,5"), itertools.count()
    trainer.model.encoder.layers[1].register_forward_hook(
        lambda module, args, x: damage(x) if next(calls) == 2 else x
    )
    message = (
        rf"In micro-batch 2, stage 1 \(cpu:1\) made source of shape {found}, but it must have "
        r"shape \(1, 6, 16\) in torch.float32"
    )
    with pytest.raises(PipelineError, match=message):
        trainer.train_step([batch(0, 5, 6, 7)])


def test_a_tensor_that_is_cut_on_its_way_is_caught():
    def cut(part, *streams):
        part[0] = part[0][:, :2262]

    trainer = pipeline("--pipeline-balance 1,7")
    message = r"micro-batch 0, stage 1 \(cpu:1\) was given source of shape \(1, 2262, 16\)"
    with (
        mock.patch("fairscale.nn.pipe.pipeline.copy", cut),
        pytest.raises(PipelineError, match=message),
    ):
        trainer.train_step([batch(0, 1, 2361, 3)])


def test_autocast_and_ragged_batches_are_refused():
    model, inputs = pipeline().model, batch(0, 5, 6, 7)["net_input"]
    with torch.autocast("cpu"), pytest.raises(PipelineError, match="Autocast doesn't reach"):
        model(**inputs)
    with pytest.raises(PipelineError, match="'source_tokens': 4, 'target_tokens': 5"):
        model(**inputs | {"src_tokens": inputs["src_tokens"][1:]})


def test_cpu_stages_take_turns_on_one_thread():
    """Only so can they share the CPU's generator, and still be replayed."""
    trainer, threads = pipeline(EVERY_LAYER), set()
    for layer in (*trainer.model.encoder.layers, *trainer.model.decoder.layers):
        layer.register_forward_hook(lambda *_: threads.add(threading.current_thread()))
    trainer.train_step([batch(0, 5, 6, 7)])
    assert len(threads) == 1
    assert threading.current_thread() not in threads


def test_a_pipe_waits_until_its_thread_has_freed_the_last_batch():
    """A thread that is still freeing tensors when Python exits aborts the process."""
    threads, specs = [], {"x": Spec(("rows",), torch.float32)}

    def double(tensors):
        threads.append(threading.current_thread())
        doubled = 2 * tensors["x"]
        weakref.finalize(doubled, time.sleep, 0.5)
        return {"x": doubled}

    pipe = CheckedPipe(specs, [Stage(double, specs, torch.device("cpu"))], 1, "never")
    pipe({"x": torch.ones(3)})
    del pipe
    gc.collect()
    assert [thread.is_alive() for thread in threads] == [False]
