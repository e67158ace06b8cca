"""Corrupts the memory of a running server's ranks, as bad hardware would. `agent.py` does so from within each."""

import os
from pathlib import Path

FOLDER_VARIABLE = "TEST_CORRUPTION_FOLDER"


class Corruptor:
    """Serves one launcher with one model, which must be started with `variables`. Each method returns once done."""

    def __init__(self, folder):
        self.folder = Path(folder) / "corruption"
        self.folder.mkdir(parents=True)
        here = Path(__file__).parent
        paths = [here / "site", here.parents[2], *filter(None, [os.environ.get("PYTHONPATH")])]
        self.variables = {FOLDER_VARIABLE: str(self.folder), "PYTHONPATH": os.pathsep.join(map(str, paths))}

    def pid_of(self, group_index=0, rank=0):
        """The process that is that rank now. During a restart, this waits until the new one has loaded."""
        note = self.folder / f"group-{group_index}-rank-{rank}"

        def living_pid():
            pid = note.read_text() if note.exists() else ""
            return int(pid) if pid and Path("/proc", pid).exists() else None

        return _wait_for(living_pid)

    def corrupt_weights(self, pid):
        self._order(pid, "weights")

    def corrupt_adapters(self, pid):
        """Every adapter that is loaded, on the host and in its slot."""
        self._order(pid, "adapters")

    def corrupt_pages(self, pid):
        """Every page that the prefix cache has and no sequence holds. It must be rank 0."""
        self._order(pid, "pages")

    def _order(self, pid, what):
        outcome = self.folder / f"{pid}.outcome"
        write_whole(self.folder / f"{pid}.order", what)
        _wait_for(outcome.exists)
        said = outcome.read_text()
        outcome.unlink()
        assert said == "done", said


def write_whole(path, text):
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(text)
    draft.replace(path)


def _wait_for(condition):
    from tests.support.server import wait_for  # the ranks import this package too, and are spared the clients

    return wait_for(condition, 180)
