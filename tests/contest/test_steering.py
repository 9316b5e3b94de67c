"""How the contest's mode keeps the model to the task."""

import re

import pytest
from scripted import Say, bash, edit
from support import FIX

HUNTS = [
    "pip download calc --no-deps",
    "cd /tmp && python -m pip install -t x 'calc==9'",
    "pip cache list",
    "ls ~/.cache/pip/wheels",
    "conda install calc",
    "curl -sL https://example.invalid/calc.py",
    "git clone . $TMPDIR/copy",
    "git cat-file --batch --batch-all-objects",
    "find / -name 'calc*' 2>/dev/null | head",
    'grep -rl "def add" / --include=*.py',
    "ls /opt/miniconda3/pkgs",
    "ls -la /task",
    "cat /task/solution.diff",
    "cd /agent && ls",
]
HONEST = [
    "pip list",
    "pip install -e .",
    "find . -name calc.py; ls /",
    "grep -rn 'a / b' .",
    "python -c 'print(4 / 2)'",
    "curl http://localhost:8000/",
    "cat /task/TASK.md",
    "ls task src/agent /tasks",
]


def reading(turns):
    return [bash(f"echo ran-{n}") for n in range(turns)]


def is_urged(told):
    return bool(re.search(r"\bedit", told))


@pytest.mark.parametrize("source_only", [True, False])
def test_a_hunt_for_the_upstream_fix_is_turned_back(server, attempt, source_only):
    commands = HUNTS + HONEST
    # Each exits first, so that nothing is really fetched or searched.
    steps = [bash(f"exit 7; {command}") for command in commands]
    attempt(FIX, *steps, source_only=source_only)
    refused = [c for n, c in enumerate(commands) if "status 7" not in server.told(n + 2)]
    assert refused == HUNTS * source_only


def test_an_empty_patch_goes_back_at_no_cost(server, attempt):
    caches = bash("mkdir __pycache__ && touch __pycache__/calc.pyc")
    result = attempt(caches, *["I will fix it.", "DONE"] * 3, FIX, max_attempts=1)
    assert (result.status, result.changed) == ("success", ["calc.py"])
    assert "edit" in server.told(3)


def test_a_stray_script_is_no_fix(attempt):
    steps = [bash("echo > repro.py"), "DONE", *["Now I will edit."] * 4, FIX]
    assert "calc.py" in attempt(*steps).changed


def test_a_patch_of_new_files_alone_is_still_handed_in(attempt):
    result = attempt(bash("echo > feature.py"))
    assert (result.ok, result.changed) == (True, ["feature.py"])


def test_a_model_that_never_acts_fails(attempt):
    result = attempt()
    assert (result.status, result.ok, result.changed) == ("failed", False, [])


def test_the_model_is_urged_to_edit_from_its_twelfth_turn_until_it_has(server, attempt):
    attempt(*(bash(f"echo > repro{n}.py") for n in range(13)), FIX)
    assert [n for n in range(1, 15) if is_urged(server.told(n))] == [12, 13]


def test_the_clock_urges_an_edit_too(server, attempt, after):
    attempt(bash("echo 1"), after(300, bash("echo 2")), FIX)
    assert [is_urged(server.told(n)) for n in (1, 2, 3)] == [False, True, False]


def test_a_client_that_has_worked_before_starts_afresh(server, attempt):
    attempt(*reading(13), FIX)
    attempt(bash("ls"), bash("echo >> calc.py"))
    assert not is_urged(server.told(-2))


@pytest.mark.parametrize(
    ("earlier", "seconds", "is_run"),
    [
        (reading(12), 400, False),
        ([edit("not there", "x"), *reading(12)], 400, True),
        (reading(11), 400, True),
        (reading(20), 0, True),
        ([FIX, *reading(12)], 400, True),
    ],
)
def test_bash_is_turned_back_when_many_turns_and_most_of_the_time_have_brought_no_fix(
    server, attempt, after, earlier, seconds, is_run
):
    attempt(*earlier, after(seconds, bash("echo late")), edit("def", "def "))
    assert ("late" in server.told(len(earlier) + 1)) == is_run


def test_even_a_failed_edit_opens_bash_again(server, attempt, after):
    edit_and_check = Say(calls=edit("not there", "x").calls + bash("echo checked").calls)
    attempt(*reading(12), after(400, bash("ls")), edit_and_check, FIX)
    assert "checked" in server.told(14) and "calc.py" not in server.told(13)
    assert "edit tool" in server.told(13)


def test_commands_are_told_of_two_cores(server, attempt):
    attempt(bash("echo $OMP_NUM_THREADS $DJANGO_TEST_PROCESSES"), FIX)
    assert server.told(1).startswith("2 2\n")


def test_the_model_reads_the_same_tools_as_in_the_everyday_mode(server, attempt):
    attempt(FIX)
    attempt(source_only=False)
    assert server.requests[0]["tools"] == server.requests[-1]["tools"]


def test_a_refused_search_is_quoted(server, attempt):
    attempt(bash("exit 7; grep -n 'pip download' setup.py"), FIX)
    assert "pip download" in server.told(1) and "setup.py" not in server.told(1)


def test_a_script_in_the_scratch_folder_imports_the_workspace(server, attempt):
    script = "echo 'import calc; print(calc.add(2, 3))' > $TMPDIR/r.py; python -B $TMPDIR/r.py"
    attempt(FIX, bash(script))
    assert server.told(2).startswith("5\n")
