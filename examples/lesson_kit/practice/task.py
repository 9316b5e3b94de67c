"""What a practice task is, and what its checkers share."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Task:
    prompt: str
    check: Callable[[], list[str]]  # what is wrong with the work: nothing, if it is right

    def verdict(self) -> tuple[bool, str]:
        """Whether the work is right, and a line that says so."""
        try:
            faults = self.check()
        except ValueError as error:  # the answer cannot even be compared with the right one
            faults = [str(error)]
        if faults:
            return False, f"FAIL: {'; '.join(faults)}"
        return True, "PASS: the checker found nothing wrong"


def read_answer(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except FileNotFoundError:
        raise ValueError(f"{file.name} was not written") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"{file.name} is not JSON: {error}") from None


def differences(label: str, given: object, wanted: Iterable[str]) -> list[str]:
    """How a list of names differs from the right one. Their order does not count."""
    if not (isinstance(given, list) and all(isinstance(name, str) for name in given)):
        return [f"{label} must be a list of strings"]
    faults = {
        "lacks": set(wanted) - set(given),
        "should not have": set(given) - set(wanted),
        "repeats": {name for name in given if given.count(name) > 1},
    }
    return [f"{label} {fault} {sorted(names)}" for fault, names in faults.items() if names]
