"""Every function and class of fairseq's that the plugin replaces, in one table.

Each replacement's docstring gives its reason. The few changes that can't wait for the user dir are
in `_fsdp_mt_hook`.
"""

from typing import Any

from fairseq import checkpoint_utils, optim, options, sequence_generator, tasks, trainer, utils
from fairseq.data import data_utils, language_pair_dataset, token_block_dataset
from fairseq.data.huffman import huffman_coder
from fairseq.data.indexed_dataset import IndexedCachedDataset
from fairseq.dataclass import utils as dataclass_utils
from fairseq.distributed import fully_sharded_data_parallel
from fairseq.distributed import utils as distributed_utils
from fairseq.logging import progress_bar
from fairseq.models import BaseFairseqModel, FairseqEncoder, distributed_fairseq_model
from fairseq.models.bart import BARTModel
from fairseq.models.transformer import transformer_encoder
from fairseq.modules import checkpoint_activations, dynamic_crf_layer, layer_drop, transformer_layer
from fairseq.modules.transformer_layer import TransformerEncoderLayerBase
from fairseq.tasks import multilingual_language_modeling
from fairseq.tasks.denoising import DenoisingTask
from fairseq.tasks.legacy_masked_lm import LegacyMaskedLMTask
from fairseq.tasks.semisupervised_translation import SemisupervisedTranslationTask
from fairseq.tasks.speech_to_speech import SpeechToSpeechTask
from fairseq.tasks.speech_to_text import SpeechToTextTask
from fairseq.tasks.translation import TranslationTask
from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask

from _fsdp_mt_hook.user_dirs import CALLEES
from fairseq_plugins.adapters.replacing import replace
from fairseq_plugins.launch import assembly, rank_process
from fairseq_plugins.models.layer_drop import KeyedLayerDrop
from fairseq_plugins.optim.cpu_adam import CpuAdam
from fairseq_plugins.patches import (
    commands,
    cpu_ranks,
    encoder_layer,
    flags,
    generation,
    libraries,
    loading,
    stock_tasks,
    update_count,
)
from fairseq_plugins.tasks.generating.repeats import RepeatBlocker
from fairseq_plugins.training.persistence.writers import Writer
from fsdp_mt.checkpoint_activations import checkpoint_wrapper

# (a module, class or registry of fairseq's; a name in it; what takes its place)
# A module's `vars` stand for that module alone, and not for those that have imported the name.
_PATCHES: list[tuple[Any, str, Any]] = [
    (options, "parse_args_and_arch", flags.parse_args_and_arch),
    (dataclass_utils, "convert_namespace_to_omegaconf", flags.convert_namespace_to_omegaconf),
    (distributed_utils, "call_main", commands.call_main),
    (distributed_utils, "distributed_main", rank_process.distributed_main),
    (distributed_utils, "all_gather_list", cpu_ranks.all_gather_list),
    (utils, "clip_grad_norm_", cpu_ranks.clip_grad_norm_),
    (distributed_fairseq_model, "DistributedDataParallel", cpu_ranks.DistributedDataParallel),
    (distributed_utils, "_broadcast_object_slow", loading.broadcast_object),
    (checkpoint_utils, "save_checkpoint", loading.save_checkpoint),
    (checkpoint_utils, "load_checkpoint", loading.load_checkpoint),
    (checkpoint_utils, "load_checkpoint_to_cpu", loading.load_checkpoint_to_cpu),
    (checkpoint_utils, "load_ema_from_checkpoint", loading.load_ema_from_checkpoint),
    (trainer, "Trainer", assembly.trainer_class(Writer())),
    (fully_sharded_data_parallel, "fsdp_enable_wrap", commands.fsdp_enable_wrap),
    (progress_bar, "progress_bar", commands.progress_bar),
    (checkpoint_activations, "checkpoint_wrapper", checkpoint_wrapper),
    (layer_drop, "LayerDropModuleList", KeyedLayerDrop),
    (TransformerEncoderLayerBase, "__init__", encoder_layer.init_without_copies),
    (TransformerEncoderLayerBase, "_load_from_state_dict", encoder_layer.load_without_copies),
    (tasks, "setup_task", generation.setup_task),
    (tasks.FairseqTask, "filter_indices_by_size", generation.filter_indices_by_size),
    (vars(sequence_generator), "NGramRepeatBlock", RepeatBlocker),
    (TranslationTask, "_inference_with_bleu", generation.inference_with_bleu),
    *(
        (task, "build_generator", generation.taking_prefixes(task.build_generator))
        for task in (TranslationMultiSimpleEpochTask, SpeechToTextTask, SpeechToSpeechTask)
    ),
    (BaseFairseqModel, "set_num_updates", update_count.set_num_updates),
    (FairseqEncoder, "set_num_updates", update_count.set_num_updates),
    *(
        (vars(module), "np", libraries.OLD_NUMPY)
        for module in (data_utils, dynamic_crf_layer, language_pair_dataset, token_block_dataset)
    ),
    *(
        (vars(module), "torch", libraries.torch_with_plain_version())
        for module in (transformer_encoder, transformer_layer)
    ),
    (vars(huffman_coder), "util", libraries.OLD_BITARRAY_UTIL),
    (TranslationFromPretrainedBARTTask, "__init__", stock_tasks.init_bart),
    (TranslationFromPretrainedBARTTask, "build_generator", stock_tasks.build_bart_generator),
    (DenoisingTask, "add_args", staticmethod(stock_tasks.add_denoising_args)),
    (SemisupervisedTranslationTask, "train_step", stock_tasks.semisupervised_step),
    (vars(multilingual_language_modeling), "ResamplingDataset", stock_tasks.resample),
    (IndexedCachedDataset, "__getitem__", stock_tasks.cached_item),
    (
        multilingual_language_modeling.MultilingualLanguageModelingTask,
        "eval_lm_dataloader",
        stock_tasks.lm_batches,
    ),
    (LegacyMaskedLMTask, "load_dataset", stock_tasks.load_legacy),
    (BARTModel, "set_beam_size", stock_tasks.set_beam_size),
    (optim.OPTIMIZER_REGISTRY, "cpu_adam", CpuAdam),
]


def apply() -> None:
    for owner, name, replacement in _PATCHES:
        if isinstance(owner, dict):
            owner[name] = replacement
        elif (owner, name) in CALLEES:
            CALLEES[owner, name] = replacement
        else:
            replace(owner, name, replacement)
