"""The far end of `runner.py`: runs blocks of Python, for ever.

The two leave files for each other in one folder. A block comes as `code`, prints into `output`,
and ends with a `status`. Its variables live in the module `__main__`.
"""

import builtins
import importlib
import os
import sys
import time
import traceback
import uuid
from pathlib import Path
from types import ModuleType

PAUSE = 0.02  # seconds between two looks for a file


def put(file: Path, text: str) -> None:
    """Write under another name first, so that nobody takes half of the text."""
    draft = file.with_suffix(".draft")
    draft.write_text(text, encoding="utf-8", errors="replace")
    draft.rename(file)


def take(file: Path) -> str:
    while not file.exists():
        time.sleep(PAUSE)
    text = file.read_text(encoding="utf-8")
    file.unlink()
    return text


def execute(code: str) -> None:
    importlib.invalidate_caches()  # a bash block may just have installed a package
    try:
        exec(compile(code, "<block>", "exec"), vars(sys.modules["__main__"]))
    except BaseException as error:  # even sys.exit() ends only the block
        frames = error.__traceback__ and error.__traceback__.tb_next  # without this function
        traceback.print_exception(type(error), error, frames)


def main(folder: Path) -> None:
    def web_search(query: str) -> str:
        """Search the web. Returns titles, addresses and excerpts."""
        name = uuid.uuid4()  # threads may search at the same time
        put(folder / f"{name}.query", query)
        return take(folder / f"{name}.results")

    vars(builtins)["web_search"] = web_search
    # Blocks may import the workspace's modules, and lesson_kit.
    sys.path[:1] = [os.getcwd(), str(Path(__file__).parents[2])]
    sys.modules["__main__"] = ModuleType("__main__")
    while True:
        execute(take(folder / "code"))
        put(folder / "status", "done")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
