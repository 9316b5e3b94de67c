"""Each worked answer is applied to a copy of the small agent, and must get past its trap."""

import json
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest
from scripted import Raw, Say, bash, call
from support import ROOT, command_for, run


@pytest.fixture
def answer(tmp_path):
    def answer(name):
        shutil.copy(ROOT / "examples/small_agent.py", tmp_path)
        diff = ROOT / f"examples/answers/{name}.diff"
        subprocess.run(["git", "apply", diff], cwd=tmp_path, check=True)
        return tmp_path / "small_agent.py"

    return answer


@pytest.mark.parametrize(
    ("number", "steps", "printed"),
    [
        (1, [bash("echo hello > hello.txt"), "Written."], "Written."),
        (2, [], "(holds the summary)"),
        (3, [call("query", sql="SELECT sum(price) FROM sales"), "Summed."], "[(42,)]"),
        (4, [bash("ls -S"), "The agent.", bash("wc -l *"), "Not very."], "Not very."),
    ],
)
def test_each_answer_works_with_the_commands_of_its_exercise(server, number, steps, printed):
    page = (ROOT / "examples/README.md").read_text()
    copying = re.search(r"(?m)^mkdir ~/mine.*", page)[0]
    (diff,) = (ROOT / "examples/answers").glob(f"{number}_*")
    applying = re.search(r"`(git -C ~/mine apply.*?)`", page)[1].replace("1_ask.diff", diff.name)
    trying = re.search(rf"(?ms)^# Exercise {number}.*?\n(?=#|```)", page)[0]
    server.play(*steps)
    command = ["bash", "-ec", f"{copying}\n{applying}\n{trying}"]
    done = subprocess.run(command, cwd=ROOT, input="y\n", capture_output=True, text=True)
    assert done.returncode == 0 and printed in done.stdout + done.stderr, done.stderr


JOIN = """    messages[1]["content"] += f"\\n\\nEarlier: {summary['content']}"\n"""
DROP = "    del messages[starts[0] : starts[len(starts) // 2]]\n"


@pytest.mark.parametrize(
    ("changes", "hint"),
    [
        (None, "No summary"),
        ({"old_turns[-KEPT:]": "old_turns"}, "only a part"),
        ({JOIN: "", DROP: f"{DROP}    messages.insert(starts[0], summary)\n"}, "for ever"),
        ({JOIN: ""}, "never reached"),
    ],
    ids=["unchanged", "all old turns", "as a turn", "thrown away"],
)
def test_the_summarys_check_fails_work_that_is_not_done(lesson, answer, changes, hint):
    file = answer("2_summarise") if changes else ROOT / "examples/small_agent.py"
    for old, new in (changes or {}).items():
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))
    done = lesson("break_it", "summary", file)
    assert done.returncode == 1 and hint in done.stdout.partition("Hint:")[2]


def test_a_person_may_think_past_the_limit_and_a_refused_call_has_a_result(server, answer, folder):
    server.play(Say(calls=bash("touch refused").calls + bash("touch allowed").calls))
    command = command_for(answer("1_ask"), "--task", "Go", "--time-limit", 4)
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE) as agent:
        with pytest.raises(subprocess.TimeoutExpired):
            agent.wait(6)
        agent.communicate(b"n\ny\n")
    assert agent.returncode == 0 and [file.name for file in folder.iterdir()] == ["allowed"]


def test_old_turns_are_summarised_by_a_request_that_fits(server, answer, folder):
    def model(request):
        return next(reading, "Finished.") if "tools" in request else "The gist."

    def shrink_the_window(request):
        server.max_body = 25_000
        return Raw(413)

    reading = iter([bash(f"seq {n} 2000") for n in range(8)])
    server.play(*[model] * 7, shrink_the_window, then=[model] * 20)
    assert run(answer("2_summarise"), "--task", "Go", cwd=folder).stdout == "Finished.\n"
    task = server.requests[-1]["messages"][1]["content"]
    assert task.startswith("Go") and "The gist." in task


def test_the_database_is_read_and_cannot_be_changed(server, answer, folder):
    with closing(sqlite3.connect(folder / "shop.db")) as database:
        database.executescript("CREATE TABLE sales (price); INSERT INTO sales VALUES (40), (2)")
    before = (folder / "shop.db").read_bytes()
    total = call("query", sql="SELECT sum(price) FROM sales")
    server.play(call("query", sql="DROP TABLE sales"), bash("rm shop.db"), total, "42 in all.")
    assert run(answer("3_sqlite"), "--task", "How much?", cwd=folder).stdout == "42 in all.\n"
    assert "42" in server.told(3) and (folder / "shop.db").read_bytes() == before


def test_a_follow_up_continues_the_conversation_and_outlasts_the_trimmer(server, answer, folder):
    looking = [bash(f"echo {n}") for n in range(4)]
    server.play(bash("true"), "First.", *looking, Raw(413), "Second.")
    done = run(answer("4_follow_up"), "--task", "Go", input="And why?\n", cwd=folder)
    assert done.stdout == "First.\nSecond.\n"
    follow_up, last = json.dumps(server.requests[2]), json.dumps(server.requests[-1])
    assert "First." in follow_up and "First." not in last and "And why?" in last
