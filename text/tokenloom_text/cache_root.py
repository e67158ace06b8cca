"""Where tokenloom keeps what it can always make again."""

import os
from pathlib import Path


def cache_folder(name: str = "") -> Path:
    """Give the path of one cache, which may not exist yet, and may not be writable."""
    home = os.path.expanduser("~")  # noqa: PTH111 (Path.home raises for a user who has none)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path(home, ".cache")) / "tokenloom" / name
