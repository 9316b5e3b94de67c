"""Typed variables that pass from one step of a plan to the next.

All this runs in the worker, which outlives the steps. So the values never travel through the
model, and even an open connection can pass. A pickled copy on disk is only for a restart.
"""

import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

from lesson_kit.planner.type_names import mismatch

values: dict[str, object] = {}


def load(namespace: dict[str, Any], names: list[str], folder: str) -> None:
    for name in names:
        try:
            if name not in values:
                values[name] = pickle.loads(Path(folder, f"{name}.pickle").read_bytes())
            namespace[name] = values[name]
        except Exception:
            print(f"{name} was lost when Python restarted. Make it again.")


def save(namespace: dict[str, Any], types: dict[str, str], folder: str) -> None:
    """Keep the outputs if every one has its declared type. Otherwise print what is wrong."""
    problems = [found for name in types if (found := problem_with(namespace, name, types[name]))]
    if problems:
        print("\n".join(problems))
        return
    for name in types:
        values[name], copy = namespace[name], b""
        with suppress(Exception):  # not every object can be pickled
            copy = pickle.dumps(values[name])
        Path(folder, f"{name}.pickle").write_bytes(copy)


def problem_with(namespace: dict[str, Any], name: str, type_name: str) -> str:
    if name not in namespace:
        return f"{name} is not set; it must be {type_name}"
    difference = mismatch(namespace[name], type_name)
    return difference and f"{name} must be {type_name}, but {difference}"
