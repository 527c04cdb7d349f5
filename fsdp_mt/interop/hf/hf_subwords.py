"""The sentencepiece model behind a tokenizer of transformers."""

import base64
import json
from collections.abc import Iterator
from typing import Any

from sentencepiece import sentencepiece_model_pb2

from fsdp_mt.corpus.subwords import Subwords
from fsdp_mt.errors import CheckpointError, DataError
from fsdp_mt.interop.foreign_files import lfs_pointer
from fsdp_mt.interop.framing import SUBWORD_FILE
from fsdp_mt.interop.hf.hf_files import find_file


def subwords_of(tokenizer: Any, source: str) -> Subwords | None:
    """None if it splits text at spaces."""
    for name in ("sp_model", "spm_source"):  # M2M-100's and Marian's
        if hasattr(tokenizer, name):
            return Subwords(getattr(tokenizer, name).serialized_model_proto())
    path = find_file(source, SUBWORD_FILE)
    if not path:  # since version 5, transformers saves only tokenizer.json
        return _rebuild(tokenizer, source)
    try:
        return Subwords.load(path)
    except DataError as error:
        raise CheckpointError(
            lfs_pointer(path) or f"{path} is not a sentencepiece model. Fetch it again."
        ) from error


def _rebuild(tokenizer: Any, source: str) -> Subwords | None:
    saved = json.loads(tokenizer.backend_tokenizer.to_str())
    model, proto = saved["model"], sentencepiece_model_pb2.ModelProto()
    if model["type"] == "WordLevel":
        return None
    spec, kinds = proto.trainer_spec, proto.SentencePiece
    if model["type"] == "Unigram":
        spec.model_type, scores = spec.UNIGRAM, dict(model["vocab"])
    elif model["type"] == "BPE":  # sentencepiece joins the pair whose piece has the best score
        merges = {"".join(pair): -n for n, pair in reversed(list(enumerate(model["merges"])))}
        pieces = sorted(model["vocab"], key=model["vocab"].get)
        spec.model_type = spec.BPE
        scores = {piece: merges.get(piece, -len(model["merges"])) for piece in pieces}
    else:
        raise CheckpointError(
            f"{source} has no {SUBWORD_FILE}, and its tokenizer is not such a model."
        )

    spec.byte_fallback = bool(model.get("byte_fallback"))
    spec.unk_id, spec.bos_id, spec.eos_id = 0, -1, -1
    byte_pieces = {f"<0x{value:02X}>" for value in range(256) if spec.byte_fallback}
    special = set(tokenizer.all_special_tokens)
    proto.pieces.add(piece="<unk>", type=kinds.UNKNOWN)
    for piece, score in scores.items():
        if piece not in special:
            kind = kinds.BYTE if piece in byte_pieces else kinds.NORMAL
            proto.pieces.add(piece=piece, score=score, type=kind)
    for table in _character_maps(saved["normalizer"] or {}):
        proto.normalizer_spec.precompiled_charsmap = base64.b64decode(table)
    return Subwords(proto.SerializeToString())


def _character_maps(normalizer: dict[str, Any]) -> Iterator[str]:
    if table := normalizer.get("precompiled_charsmap"):
        yield table
    for inner in normalizer.get("normalizers", ()):
        yield from _character_maps(inner)
