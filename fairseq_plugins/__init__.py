"""The `--user-dir` of fsdp-mt. Importing it registers our components and applies our patches."""

import logging
import warnings

# fairseq and fairscale cause these on every run, and users can do nothing about them.
warnings.filterwarnings("ignore", r"`torch\.(cuda\.amp|jit)\.", FutureWarning)
warnings.filterwarnings("ignore", "'pin_memory' argument is set as true but no accelerator")
# On import, it asks for a package that only speech synthesis needs.
logging.getLogger("fairseq.tasks.text_to_speech").setLevel(logging.WARNING)

from fairseq_plugins import criterions, models, patches, tasks  # noqa: E402

__all__ = ["criterions", "models", "tasks"]

patches.apply()
