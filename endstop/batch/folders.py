"""A folder as a batch: one item for each file in it."""

import os
from pathlib import Path

from endstop.batch.items import Item
from endstop.exceptions import ConfigError
from endstop.tools.files import is_secret

# Office keeps a lock file beside each document that is open.
HIDDEN = (".", "~$")
# What file managers leave behind with no dot in front.
LITTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "@eadir"}


def items_in(folder: Path) -> list[Item]:
    """No file is opened. Its bytes say what it is, once its turn has come."""
    names = sorted(path.name for path in folder.iterdir())
    shown = [name for name in names if not (name.startswith(HIDDEN) or name.lower() in LITTER)]
    # Text is sent to the model too, and a key that lies among the documents must not be.
    shown = [name for name in shown if not is_secret(folder, folder / name)]
    if not shown:
        raise ConfigError("The folder has no files.")
    return [Item(id=os.fsencode(name).decode(errors="backslashreplace"), input=folder / name) for name in shown]
