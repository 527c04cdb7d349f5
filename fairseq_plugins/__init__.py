"""The `--user-dir` of fsdp-mt. Importing it registers our components and applies our patches."""

import logging
import warnings

from _fsdp_mt_hook.deprecations import hide_if_fairseqs_command

hide_if_fairseqs_command()
# fairseq causes this on every run, and users can do nothing about it.
warnings.filterwarnings("ignore", "'pin_memory' argument is set as true but no accelerator")
# On import, it asks for a package that only speech synthesis needs.
logging.getLogger("fairseq.tasks.text_to_speech").setLevel(logging.WARNING)

from fairseq_plugins import criterions, models, patches, tasks  # noqa: E402

__all__ = ["criterions", "models", "tasks"]

patches.apply()
