"""The folder of a server's sockets. It lies among the temporary files, where a cleaner may remove it."""

import os
import stat
from pathlib import Path

from tokenloom_proto.errors import StartupError


def restore_run_folder(folder: Path) -> None:
    """Make the folder again if it has gone. Its sockets take no key, so one that others can reach is refused."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        folder.mkdir(mode=0o700)
    except FileExistsError:
        found = folder.lstat()
        is_private = found.st_uid == os.geteuid() and not found.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
        if not stat.S_ISDIR(found.st_mode) or not is_private:
            raise StartupError(f"{folder} is no longer a folder that only this user can reach") from None
