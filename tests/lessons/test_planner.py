import itertools
import json
from pathlib import Path

import pytest
from lesson_kit.planner.type_names import mismatch, parse_type
from scripted import Raw

STAFF = """| Name | Skills |
|---|---|
| Staff A | Python, SQL |
| Staff B | Figma |
| Staff C | Sales, Excel |
| Staff D | Rust |
"""
READ = """rows = [line.split("|")[1:3] for line in open("staff.md").readlines()[2:]]
staff = {name.strip(): skills.strip().split(", ") for name, skills in rows}"""
GROUP = """assert "rows" not in globals()
groups = {"engineering": [], "design": [], "business": []}
for name, skills in staff.items():
    other = "design" if "Figma" in skills else "business"
    groups["engineering" if {"Python", "Rust"} & set(skills) else other].append(name)"""
WRITE = """for group, names in groups.items():
    with open(f"{group}.md", "w") as file:
        file.write("\\n".join(names))"""
TABLE = "dict[str, list[str]]"


def step(goal, inputs=None, **outputs):
    return {"goal": goal, "inputs": inputs or {}, "outputs": outputs}


def plan(*steps):
    return f"```json\n{json.dumps({'steps': steps})}\n```\nFiles are named {{group}}.md"


def python(code):
    return f"```python\n{code}\n```"


def doing(code, summary="Done."):
    """A step's replies: the code, the answer, and the answer again after the re-check."""
    return [python(code), summary, summary]


def test_a_whole_task_with_real_code(server, lesson, folder):
    (folder / "staff.md").write_text(STAFF)
    steps = [step("Read", staff=TABLE), step("Sort", {"staff": TABLE}, groups=TABLE)]
    steps.append(step("Write", {"groups": TABLE}))
    server.play(
        *[plan(*steps), *doing(READ, "Read four people.")],
        *[plan(*steps[1:]), *doing(GROUP)],
        *[plan(steps[2]), *doing(WRITE, "Wrote three files.")],
    )
    done = lesson("planner", "Sort staff.md into three groups {x}")
    assert (done.returncode, done.stdout) == (0, "Wrote three files.\n")
    assert {file.stem: file.read_text() for file in folder.glob("*.md")} == {
        "staff": STAFF,
        "engineering": "Staff A\nStaff D",
        "design": "Staff B",
        "business": "Staff C",
    }
    assert len(server.requests[5]["messages"]) == 2 and "Read four people." in server.told(5)
    assert "Staff A" not in json.dumps(server.requests)


def test_a_step_cannot_finish_with_a_wrong_type(server, lesson):
    server.play(
        *[plan(step("Count", ages="list[int]")), "Done."],
        *[python("ages = [1, '2']"), "Done.", *doing("ages = [1, 2]")],
    )
    assert lesson("planner", "Count").returncode == 0
    assert "ages is not set" in server.told(2)
    assert "ages must be list[int], but item 1" in server.told(4)


def test_the_remaining_plan_can_be_rewritten(server, lesson, folder):
    server.play(
        *[plan(step("Find", n="int"), step("Old idea")), *doing("n = 6 * 7")],
        *[plan(step("New idea", {"n": "int"})), *doing("open(str(n), 'w')")],
    )
    done = lesson("planner", "Go")
    assert "is now: ['New idea']" in done.stderr and (folder / "42").exists()


def test_an_unreadable_rewrite_keeps_the_plan(server, lesson):
    server.play(plan(step("First"), step("Second")), "Done.", "Done.", *["Eh?"] * 4)
    done = lesson("planner", "Go")
    assert done.returncode == 0 and "Step 2: Second" in done.stderr


@pytest.mark.parametrize(
    "struggle", [["This is **TOO LARGE**: two jobs"], [python(n) for n in range(10)]]
)
def test_a_step_that_is_too_large_is_split(server, lesson, struggle):
    halves = [step("One half", a="int"), step("Other half", {"a": "int"})]
    server.play(
        *[plan(step("Everything")), *struggle, plan(*halves), *doing("a = 1")],
        *[plan(halves[1]), *doing("print(a)", "Both done.")],
    )
    assert lesson("planner", "Go").stdout == "Both done.\n"
    assert "too large" in server.told(len(struggle) + 1)


def test_inputs_survive_a_restart(server, lesson):
    use = step("Use", {"n": "int"})
    server.play(
        *[plan(step("Find", n="int"), use), *doing("n = 6 * 7"), plan(use)],
        *[python("import os; os._exit(1)"), *doing("print(n)")],
    )
    assert lesson("planner", "Go").returncode == 0 and "Result:\n42" in server.told(7)


def test_invalid_plans_go_back_with_their_fault(server, lesson):
    bad_name = plan(step("A", **{"../x": "int"}))
    server.play(plan(*[step("A")] * 11), plan(step("A", {"x": "int"})), bad_name, plan())
    done = lesson("planner", "Go")
    assert done.returncode == 1 and "no valid plan" in done.stderr
    for index, fault in enumerate(["over 10 steps", "no earlier step", "no name"], 1):
        assert fault in server.told(index)


def test_type_names_are_parsed():
    assert parse_type("Dict[str, tuple[int, ...]] | None") == dict[str, tuple[int, ...]] | None


@pytest.mark.parametrize(
    "name", ["__import__('os')", "string", "list['x']", "int[str]", "", "int, str"]
)
def test_other_names_are_refused(name):
    with pytest.raises(ValueError, match="not a type"):
        parse_type(name)


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("pathlib.Path", Path(), "."),
        ("dict[str, Path | None]", {"a": Path(), "b": None}, {"a": Path(), "b": 1}),
        ("typing.Callable", len, 1),
    ],
)
def test_any_class_is_checked(name, right, wrong):
    assert not mismatch(right, name) and mismatch(wrong, name)


def test_an_open_connection_and_a_class_of_the_step_pass_on(server, lesson):
    types = {"db": "sqlite3.Connection", "rows": "list[Row]"}
    use = step("Use", types)
    make = """import os, sqlite3
db, rows, FACTOR = sqlite3.connect(":memory:"), [], 7
db.execute("CREATE TABLE t AS SELECT 6")
class Row:
    def times(self, n): return n * FACTOR
rows.append(Row())
os.chdir("..")"""
    read = "print(rows[0].times(*db.execute('SELECT * FROM t').fetchone()), 'FACTOR' in dir())"
    server.play(
        *[plan(step("Open", **types), use), python("db, rows = 'db', []"), "Done.", *doing(make)],
        *[plan(use), *doing(f"{read}\nimport os; print(os.path.basename(os.getcwd()))")],
    )
    assert lesson("planner", "Go").returncode == 0
    assert "db must be sqlite3.Connection, but str is not" in server.told(3)
    assert server.told(8).endswith("Result:\n42 False\nwork")


def test_what_cannot_survive_a_restart_is_named(server, lesson):
    rest = [step("Crash", {"file": "object"}), step("Use", {"file": "object"})]
    server.play(
        *[plan(step("Open", file="object"), *rest), *doing("file = open('f', 'w')"), plan(*rest)],
        *[*doing("import os; os._exit(1)"), plan(rest[1])],
    )
    lesson("planner", "Go")
    assert "file was lost" in server.told(6) and "file was lost" in server.told(9)


def test_only_plans_get_the_schema_and_the_planner_model(server, lesson):
    server.play(plan(step("First"), step("Second")), *doing("pass"), plan())
    assert "Turns: 5." in lesson("planner", "Go", "--planner-model", "wise").stderr
    asked = [(request["model"], "response_format" in request) for request in server.requests]
    assert asked == [("wise", True), *[("scripted", False)] * 3, ("wise", True)]
    assert server.requests[0]["response_format"]["json_schema"]["schema"]["required"] == ["steps"]


@pytest.mark.parametrize("words", ["This response_format type is unavailable now", "Bad request"])
def test_a_server_that_refuses_the_schema_gets_the_prompt_alone(server, lesson, words):
    replies = iter([plan(step("First"), step("Second")), *doing("pass", "All done."), plan()])

    def reply(request):
        return Raw(400, {"error": words}) if "response_format" in request else next(replies)

    server.play(then=itertools.repeat(reply))
    assert lesson("planner", "Go").stdout == "All done.\n"
