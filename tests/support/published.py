"""Small models with random weights, in the files that M2M-100, NLLB and mBART were published in.

This module must not import the plugin.
"""

import io
import json
import random
import shutil

import sentencepiece
import torch

# Each family's codes for English and German.
FAMILIES = {
    "m2m": ("en", "de"),
    "nllb": ("eng_Latn", "deu_Latn"),
    "mbart25": ("en_XX", "de_DE"),
    "mbart50": ("en_XX", "de_DE"),
}
SENTENCES = [
    "The dog runs in the garden.",
    "Zwei Männer  spielen Fußball",
    "a ﬁne cat, 東京 and § there",  # a ligature to normalize, and unknown characters
]
_WORDS = (
    "The the dog cat runs plays in on garden street and there fine Zwei Männer spielen Fußball "
    "der Hund läuft im Garten auf Straße und eine Katze a man, woman. zebra quick jumps"
)


def sentences(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(_WORDS.split(), k=draw.randint(3, 8))) for _ in range(count)]


def subword_model(kind, lines, size):
    """With sentencepiece's own ids and normalization, which are not those of `prepare`."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type=kind,
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=1,
        minloglevel=2,
    )
    return model.getvalue()


def train_subwords(path, kind, lines=None, size=120):
    """Write such a model, and return its pieces."""
    path.write_bytes(subword_model(kind, lines or sentences(300), size))
    processor = sentencepiece.SentencePieceProcessor(str(path))
    return [processor.id_to_piece(number) for number in range(3, len(processor))]


def counted(pieces):
    """As in M2M-100's dictionary: in another order, less one piece, plus a symbol that is none."""
    symbols = [*(piece for piece in pieces if piece != "▁cat"), "§"]
    assert len(symbols) == len(pieces)
    return random.Random(0).sample(symbols, len(symbols))


def save_for_transformers(family, folder):
    import transformers

    folder.mkdir()
    spm = folder / "sentencepiece.bpe.model"
    pieces = train_subwords(spm, "unigram" if "mbart" in family else "bpe")
    if family == "m2m":
        symbols = ["<s>", "<pad>", "</s>", "<unk>", *counted(pieces)]
        (folder / "vocab.json").write_text(json.dumps({s: n for n, s in enumerate(symbols)}))
        tokenizer = transformers.M2M100Tokenizer(str(folder / "vocab.json"), str(spm))
        rows = len(symbols) + 100 + 8
    elif family == "nllb":
        codes = transformers.models.nllb.tokenization_nllb.FAIRSEQ_LANGUAGE_CODES
        tokenizer = transformers.NllbTokenizer.from_pretrained(folder, extra_special_tokens=codes)
        rows = len(tokenizer) + 2
    else:
        name = {"mbart25": "MBart", "mbart50": "MBart50"}[family]
        tokenizer = getattr(transformers, f"{name}Tokenizer").from_pretrained(folder)
        rows = len(tokenizer)
    tokenizer.save_pretrained(folder)

    kind = "MBart" if "mbart" in family else "M2M100"
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=rows,
        d_model=16,
        max_position_embeddings=128,
        scale_embedding=True,
        **{f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes},
    )
    model = getattr(transformers, f"{kind}ForConditionalGeneration")(config)
    randomize(model).save_pretrained(folder)
    return folder


def edit_json(name, **changes):
    def edit(folder):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))

    return edit


def without_sentencepiece(folder, copy):
    return shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.model"))


@torch.no_grad()
def randomize(model):
    """With gains of either sign, or else a tied model only repeats its last token."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = "norm" in name and name.endswith("weight")
        parameter.normal_(0, 1 if is_gain else 0.05 if "bias" in name else 0.3, generator=generator)
    return model


def save_with_fairseq(command, path):
    """A checkpoint of the untrained model, in the form that fairseq wrote before Hydra."""
    from fairseq import tasks

    from tests.support.runs import parse_flags

    args = parse_flags(command)
    task = tasks.setup_task(args)
    weights = randomize(task.build_model(args)).half().state_dict()
    history = [{"criterion_name": "", "lr_scheduler_state": {}}]
    state = {"args": args, "model": weights, "optimizer_history": history, "extra_state": {}}
    torch.save(state, path)


@torch.no_grad()
def decode_with_fairseq(path, pair, lines):
    """Stock fairseq's source ids, greedy output and logits for each line of pieces."""
    from fairseq import checkpoint_utils
    from fairseq.dataclass.configs import GenerationConfig

    languages = dict(zip(("source_lang", "target_lang"), pair, strict=True))
    (model,), _, task = checkpoint_utils.load_model_ensemble_and_task([str(path)], languages)
    model, results = model.float().eval(), []
    vars(task).setdefault("args", task.cfg)  # which mBART's task in fairseq 0.12.2 lacks
    generator = task.build_generator([model], GenerationConfig(beam=1, max_len_b=12))
    for line in lines:
        tokens = task.source_dictionary.encode_line(line, add_if_not_exist=False).long()
        dataset = task.build_dataset_for_inference([tokens], [len(tokens)])
        sample = dataset.collater([dataset[0]])
        found = task.inference_step(generator, [model], sample)[0][0]["tokens"]
        logits = model(**sample["net_input"], prev_output_tokens=found[None])[0]
        results.append((sample["net_input"]["src_tokens"], found, logits))
    return results
