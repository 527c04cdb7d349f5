"""`fsdp_translation`, against the stock multilingual task."""

import pytest
import torch

from tests.support.runs import PLUGIN
from tests.support.tasks import batches


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--sampling-method temperature --sampling-temperature 5 --decoder-langtok",
        "--sampling-method uniform --encoder-langtok tgt --lang-tok-style mbart",
        "--left-pad-source False --left-pad-target True",
        "--sampling-method RoundRobin --lang-dict {data}/langs.txt "
        "--fixed-dictionary {data}/dict.txt",
        "--encoder-langtok src --decoder-langtok --lang-tok-replacing-bos-eos --langs fr,en,de",
        """--sampling-weights "{{'main:en-de': 0.1, 'main:en-fr': 0.9}}" --virtual-epoch-size 99""",
        "--lang-pairs de-en,en-de --truncate-source --max-source-positions 5 --enable-lang-ids",
        """--extra-data '{{"mined": "{data}"}}' --extra-lang-pairs '{{"mined": "en-fr"}}' """
        """--langtoks-specs main,mined --langtoks '{{"mined": ("src.mined", "tgt")}}'""",
    ],
)
def test_it_makes_the_batches_of_the_stock_task(options, data, stock):
    command = f"{data} --lang-pairs en-de,en-fr {options.format(data=data)}"
    expected = stock(batches, f"{command} --task translation_multi_simple_epoch")
    torch.testing.assert_close(batches(f"{command} --task fsdp_translation {PLUGIN}"), expected)
