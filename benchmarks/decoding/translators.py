"""One system of the translation benchmark, as a script that runs beside any checkout's code.

Each line of its input is a batch with the length that its translations must have. It answers with
the CPU time that it took from raw text to raw text, and with the translations.
"""

import importlib
import io
import json
import logging
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Translate = Callable[[list[str], int, int], list[str]]  # of lines, a beam and a length


def ours(model: Path) -> Translate:
    """All that the command does with its lines."""
    from fsdp_mt.bulk.outputs import StreamOutput
    from fsdp_mt.bulk.pump import Pump
    from fsdp_mt.bulk.translating import Translating
    from fsdp_mt.corpus.pairs import Pair
    from fsdp_mt.interop.ctranslate2.ct2_backend import Ct2Backend
    from fsdp_mt.translation.backend import Backend, Direction, Loading
    from fsdp_mt.translation.jobs import WINDOW, Batching, Request, TranslationJob
    from fsdp_mt.translation.search_options import SearchOptions

    if model.is_dir():
        backend: Backend = Ct2Backend([model], Loading("cpu"))
    else:
        from fairseq_plugins.inference.torch_backend import TorchBackend
        from fsdp_mt.devices import limit_kernel_caches

        limit_kernel_caches()
        backend = TorchBackend([model], Loading("cpu"))

    def translate(lines: list[str], beam: int, length: int) -> list[str]:
        options, out = SearchOptions(beam, min_length=length, max_length=length), io.BytesIO()
        job = TranslationJob(backend, Direction(Pair("en", "de")), options, Batching(), "", False)
        pump = Pump(Translating(job, as_json=False), StreamOutput(out), WINDOW, ranks=1)
        pump.run(map(Request, lines), None, shows_bar=False)
        return out.getvalue().decode().split("\n")[:-1]

    return translate


def earlier(model: Path) -> Translate:
    """The decoding of commit 39a6fca, whose public classes can't set a length."""
    import torch

    from fairseq_plugins.translator import Translator
    from fsdp_mt.corpus.pairs import Pair

    decoding = importlib.import_module("fairseq_plugins.decoding")
    translator: Any = Translator(model)
    task, network = translator.task(Pair("en", "de")), translator._model

    @torch.no_grad()
    def translate(lines: list[str], beam: int, length: int) -> list[str]:
        search = {"beam": beam, "min_len": length + 1, "max_len_b": length + 1}  # with its language
        job = decoding.Job(task, lines, network, search)
        found: dict[int, Any] = {}
        for batch in job.batches():
            found |= job.decode(batch, network, torch.device("cpu"))
        return job.lines(found)

    return translate


def transformers(model: Path) -> Translate:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    network = AutoModelForSeq2SeqLM.from_pretrained(model)
    tokenizer.src_lang = "en"

    def translate(lines: list[str], beam: int, length: int) -> list[str]:
        found = network.generate(
            **tokenizer(lines, return_tensors="pt", padding=True),
            forced_bos_token_id=tokenizer.convert_tokens_to_ids("__de__"),
            num_beams=beam,
            max_length=None,
            min_new_tokens=length + 1,
            max_new_tokens=length + 2,
            forced_eos_token_id=tokenizer.eos_token_id,
        )
        return tokenizer.batch_decode(found, skip_special_tokens=True)

    return translate


def ctranslate2(model: Path) -> Translate:
    import sentencepiece
    from ctranslate2 import Translator

    translator = Translator(str(model))
    subwords = sentencepiece.SentencePieceProcessor(str(model / "sentencepiece.bpe.model"))

    def translate(lines: list[str], beam: int, length: int) -> list[str]:
        found = translator.translate_batch(
            [["__en__", *subwords.encode(line, out_type=str), "</s>"] for line in lines],
            [["__de__"]] * len(lines),
            beam_size=beam,
            min_decoding_length=length + 1,
            max_decoding_length=length + 1,
        )
        return [subwords.decode(each.hypotheses[0][1:]) for each in found]

    return translate


def main() -> None:
    logging.disable(logging.WARNING)  # every translation is cut
    translate = globals()[sys.argv[1]](Path(sys.argv[2]))
    for line in sys.stdin:
        start = time.process_time()
        found = translate(*json.loads(line))
        print(json.dumps([time.process_time() - start, found]), flush=True)


if __name__ == "__main__":
    main()
