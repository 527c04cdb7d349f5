"""Stand-ins for libraries that are broken, outdated or absent."""

import os

from tests.support.commands import REPO


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return os.pathsep.join([str(folder), str(REPO)])
