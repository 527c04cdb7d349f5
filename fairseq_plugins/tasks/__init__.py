from fairseq_plugins.data.open_files import raise_file_limit
from fairseq_plugins.tasks import translation

__all__ = ["translation"]

# Here, because fairseq's own tasks and commands need it too, and call nothing of ours first.
raise_file_limit()
