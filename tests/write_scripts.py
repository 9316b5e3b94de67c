"""Saves the scripts that stand in agent.py's strings, as real runs write them out, for the linters.

.ci/run calls it:  python tests/write_scripts.py FOLDER
"""

import shlex
import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from scripted import Server, bash
from support import FIX, Repository

from agent import Client, solve


def main(target):
    with tempfile.TemporaryDirectory() as folder, closing(Server()) as server:
        tempfile.tempdir = folder
        for mode in ("contest", "everyday"):
            copy = shlex.quote(f"{target}/git-{mode}.sh")
            server.play(bash(f'cp "$(command -v git)" {copy}'), FIX)
            workspace, client = Repository(Path(folder, mode)).path, Client(server.url, "m")
            result = solve("Go", workspace=workspace, client=client, source_only=mode == "contest")
        shutil.copy(shlex.split(result.undo)[-1], target)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
