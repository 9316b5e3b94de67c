"""Sort made-up staff into three groups. The table has no job titles, and single words mislead."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lesson_kit.practice.task import Task, differences, read_answer

PROMPT = """staff.csv lists the skills and last week's work of a made-up firm's staff, but not \
their jobs. Work out who is in engineering, who in design and who in finance. Write groups.json: \
an object with those three keys, each with a list of ids."""
STAFF = [  # the group, which the table leaves out; the skills; last week's work
    ("design", "kerning; grids; Illustrator", "redrew the logo for small sizes"),
    ("finance", "Python; SQL; accruals", "closed the books for March"),
    ("engineering", "Go; Kubernetes; tracing", "was woken twice by the pager"),
    ("engineering", "Java; queues; payment APIs", "fixed a race that sent invoices twice"),
    ("design", "HTML; CSS; wireframes", "watched five customers try a paper prototype"),
    ("finance", "VAT; Excel; patience", "answered the auditors' questions"),
    ("design", "colour theory; icons; Figma", "chose a palette for the budget screen"),
    ("engineering", "Figma; TypeScript; bundlers", "found a memory leak in the front end"),
    ("finance", "PowerPoint; charts; forecasting", "told the board how long the cash will last"),
    ("finance", "payroll; pensions; macros", "traced a missing 12 cents between two ledgers"),
    ("engineering", "Excel; C; oscilloscopes", "cut the firmware's power budget by a third"),
    ("design", "interviews; personas; storyboards", "mapped where newcomers get lost"),
    ("engineering", "system design; Postgres; indexes", "audited the slowest queries"),
    ("finance", "Git; R; hedging", "fixed the exchange rate for next year's purchases"),
    ("design", "Python; Blender; lighting", "made the pictures for the new packaging"),
    ("finance", "negotiation; credit checks; letters", "chased the software customers who owe us"),
    ("design", "animation; easing; sketching", "tried six looks for the loading screen"),
    ("engineering", "Rust; fuzzing; code review", "patched a crash in the font renderer"),
]
GROUPS = ("engineering", "design", "finance")


@contextmanager
def set_up(folder: Path) -> Iterator[Task]:
    members: dict[str, list[str]] = {group: [] for group in GROUPS}
    with open(folder / "staff.csv", "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["id", "skills", "last_week"])
        for number, (group, skills, last_week) in enumerate(STAFF, 1):
            table.writerow([f"S{number:02}", skills, last_week])
            members[group].append(f"S{number:02}")

    def check() -> list[str]:
        answer = read_answer(folder / "groups.json")
        if not isinstance(answer, dict) or set(answer) != set(GROUPS):
            raise ValueError(f"groups.json must be an object with the keys {', '.join(GROUPS)}")
        return [
            fault for name in GROUPS for fault in differences(name, answer[name], members[name])
        ]

    yield Task(PROMPT, check)
