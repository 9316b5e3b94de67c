import ast
import itertools
import json
import resource
import shutil
import sys
from pathlib import Path

import pytest
from scripted import KEY, Raw, Say, bash, call, edit, event, sse
from support import ROOT, closed_port, eventually, has_ended, run, run_on_terminal

SOURCE = ROOT / "examples/small_agent.py"


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """The file in a folder of its own, where it cannot import anything of the project's."""
    monkeypatch.delenv("PYTHONPATH")
    (tmp_path / "alone").mkdir()
    return shutil.copy(SOURCE, tmp_path / "alone")


@pytest.fixture
def small(copy, folder):
    return lambda *flags: run(copy, "--task", "Go", "--workspace", folder, *flags)


def last_line(done):
    return done.stderr.splitlines()[-1]


def test_it_imports_only_httpx_and_the_standard_library():
    nodes = list(ast.walk(ast.parse(SOURCE.read_text())))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module.split(".")[0] for node in nodes if isinstance(node, ast.ImportFrom)}
    assert modules - sys.stdlib_module_names == {"httpx"}


@pytest.mark.parametrize("thought", ["Hm\u2028so.", ""])
@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_it_acts_sends_reasoning_back_and_keeps_the_key(server, small, folder, field, thought):
    calls = [("bash", {"command": f"echo {word}$OPENAI_API_KEY | tee -a made"}) for word in "ab"]
    server.play(Say(calls=calls, reasoning=thought, reasoning_field=field), "Made.")
    done = small()
    assert (done.returncode, (folder / "made").read_text()) == (0, "a\nb\n")
    assert server.requests[1]["messages"][2][field] == thought and done.stdout == "Made.\n"
    assert len(server.requests) == 2 and server.authorization == f"Bearer {KEY}"


def test_whole_calls_under_one_index_stay_apart(server, small, folder):
    def whole(name):
        function = {"name": "bash", "arguments": json.dumps({"command": f"touch {name}"})}
        return event({"tool_calls": [{"index": 0, "id": name, "function": function}]})

    server.play(Raw(body=b": alive\n\ndata:\n\n" + whole("a") + whole("b") + event(finish="stop")))
    assert small().returncode == 0 and {file.name for file in folder.iterdir()} == {"a", "b"}


@pytest.mark.parametrize(
    "reply",
    [
        Say("First I will", finish="length"),
        Say(reasoning="Hm", finish="length"),
        Say(calls=[("bash", '{"command": "touch half')], finish="length"),
        Say(calls=[("bash", '{"command": "touch half')], finish="tool_calls"),
        Say(""),
    ],
)
def test_a_cut_reply_is_neither_run_nor_taken_for_the_answer(server, small, folder, reply):
    server.play(reply, bash("touch whole"))
    done = small()
    assert done.returncode == 0 and [file.name for file in folder.iterdir()] == ["whole"]
    assert "cut off" in server.told(1) and server.told(1) in done.stderr


@pytest.mark.parametrize(
    "failure",
    [
        Raw(429),
        Raw(503),
        Raw(body=sse({"error": "overloaded"})),
        Raw(body=b"data: {broken\n\n"),
        Say("Half", finish=None),
        Say("Half", finish="insufficient_system_resource"),
        Say("Half", finish="abort"),
        Say("Half", finish="server_interrupted"),
        Say("Half", finish="content_filter"),
    ],
)
def test_a_failed_request_is_sent_again_as_it_was(server, small, failure):
    server.play(failure)
    assert small().returncode == 0 and server.requests[1] == server.requests[0]


def test_a_server_that_has_answered_gets_more_tries_than_a_new_one(server, small):
    server.play(bash("true"), *[Raw(500, "Out of memory")] * 4)
    assert small().returncode == 0
    server.play(*[Raw(500, "Out of memory")] * 4)
    done = small()
    assert done.returncode == 1 and last_line(done).endswith("HTTP 500: Out of memory")


@pytest.mark.parametrize("failures", [[429] * 4, [503, 429, 429, 500]])
def test_a_server_that_is_busy_at_the_start_is_waited_for(server, small, failures):
    server.play(*map(Raw, failures))
    assert small().returncode == 0


def test_the_wait_for_a_busy_server_ends_with_the_time(server, small):
    server.play(then=itertools.repeat(Raw(429, "Rate limit")))
    done = small("--time-limit", 6)
    assert done.returncode == 1 and "Rate limit" in done.stderr and "OPENAI_" not in done.stderr


@pytest.mark.parametrize("refusal", [Raw(413), Raw(400, "maximum context length")])
def test_a_refused_history_keeps_the_task_and_the_newest_turn(server, small, refusal):
    server.play(bash("echo old"), bash("echo new"), refusal, refusal)
    done = small()
    _, task, _, result = server.requests[-1]["messages"]
    assert task["content"].startswith("Go") and result["content"].startswith("new")
    assert done.returncode == 1 and "too large" in last_line(done)


@pytest.mark.parametrize(
    ("step", "told"),
    [
        (call("touch", path="made"), "bash, edit"),
        (call("bash", cmd="touch made"), "cmd"),
        (call("bash", command=7), "TypeError"),
        (bash("touch made\0"), "ValueError"),
        (edit("a", "b", "made"), "FileNotFoundError"),
        (bash("printf 'caf\\351'; exit 3"), "caf\ufffd[exit status 3]"),
        (bash("cat"), "[exit status 0]"),
    ],
)
def test_what_goes_wrong_in_a_call_is_text_for_the_model(server, small, folder, step, told):
    server.play(step)
    assert small().returncode == 0 and told in server.told(1) and not any(folder.iterdir())


def test_a_flood_keeps_its_two_ends(server, small):
    server.play(bash("echo first; seq 3000000; echo last"))
    assert small().returncode == 0 and len(server.told(1)) < 17_000
    assert server.told(1).startswith("first\n") and "3000000\nlast\n" in server.told(1)


# The output overfills the pipe, so the signal is sent only once the agent has begun to read.
@pytest.mark.parametrize(("ending", "status"), [("true", 0), ("seq 99999; kill $PPID; wait", 1)])
def test_no_background_job_outlives_the_run(server, small, folder, ending, status):
    server.play(bash(f"sleep 999 & echo $! > pid; {ending}"))
    assert small().returncode == status
    assert eventually(lambda: has_ended((folder / "pid").read_text()))


def test_it_does_not_wait_for_a_server_that_holds_a_finished_stream_open(server, small):
    server.play(
        bash("true"), Say("Yes.", linger=event(finish="stop") + b"data: [DONE]\n\n", hang=b"")
    )
    assert small().returncode == 0 and len(server.requests) == 2


def test_the_clock_ends_a_reply_that_never_does(server, small):
    server.play(then=itertools.repeat(Say(hang=event({"reasoning": "Hm. "}))))
    done = small("--time-limit", 2)
    assert done.returncode == 1 and last_line(done).startswith("error: ") and not done.stdout


@pytest.mark.parametrize(
    ("flags", "typed", "status"), [([], "y\n", 0), ([], "\n", 1), (["--yes"], "", 0)]
)
def test_it_asks_first_on_a_terminal(server, copy, folder, flags, typed, status):
    done = run_on_terminal(copy, "--task", "Go", *flags, typed=typed, cwd=folder)
    assert (done.returncode, bool(server.requests)) == (status, status == 0)


@pytest.mark.parametrize("name", ["task.md", "-"])
def test_the_task_file_is_read_from_where_the_user_stands(server, copy, tmp_path, folder, name):
    (tmp_path / "task.md").write_text("\ufeffCafé")
    done = run(copy, "--task-file", name, "--workspace", folder, cwd=tmp_path, input="Café")
    assert done.returncode == 0 and server.told(0).split("\n")[1] == "Café"


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        (["--task", " "], {}, "empty"),
        (["--workspace", "nowhere"], {}, "nowhere"),
        (["--time-limit", "0"], {}, "--time-limit"),
        ([], {"OPENAI_MODEL": ""}, "OPENAI_MODEL"),
        ([], {"OPENAI_BASE_URL": "localhost:1/v1"}, "OPENAI_BASE_URL"),
        ([], {"OPENAI_API_KEY": "sk-one\ntwo"}, "OPENAI_API_KEY"),
    ],
)
def test_a_wrong_set_up_gets_one_line(server, small, monkeypatch, flags, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    done = small(*flags)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and line.startswith("error: ") and cause in line


def test_a_refusal_and_a_missing_server_are_named(server, small, monkeypatch):
    server.play(Raw(401, "Wrong\nkey"))
    done = small()
    assert done.returncode == 1 and last_line(done).startswith("error: HTTP 401: Wrong key")
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{closed_port()}")
    assert last_line(small()).startswith("error: No reply from OPENAI_BASE_URL")


def test_a_small_model_gets_the_file_names_and_one_send_back(server, small, folder):
    (folder / "greeting.py").write_text("Helo")
    server.play("I would edit it.", edit("Helo", "Hello", "greeting.py"), "Fixed.")
    assert small().stdout == "Fixed.\n" and (folder / "greeting.py").read_text() == "Hello"
    assert "greeting.py" in server.told(0)


@pytest.mark.parametrize("second", ["As I said.", "It is 4."])
def test_an_answer_that_was_sent_back_is_printed_once_and_the_note_is_shown(server, small, second):
    server.play("It is 4.", second)
    done = small()
    assert done.stdout.count("It is 4.") == 1 and server.told(1) in done.stderr


def test_the_key_reaches_neither_the_model_nor_a_command_and_is_not_overwritten(
    server, small, folder, monkeypatch
):
    def write_back(request):
        return bash(f"echo {server.told(1).split()[0]} > .env")

    monkeypatch.setenv("DEEPSEEK_API_KEY", KEY)
    (folder / ".env").write_text(f"KEY={KEY}\n")
    server.play(bash("cat .env; env > env.txt"), write_back)
    assert KEY not in small().stderr + json.dumps(server.requests)
    assert KEY in (folder / ".env").read_text() and KEY not in (folder / "env.txt").read_text()


@pytest.mark.parametrize(
    ("key", "is_hidden"), [("QwErTyUiOpAsDfGhJkLz", True), ("Qz7" * 61, True), ("lmstudio", False)]
)
def test_a_key_is_masked_before_any_cut_and_a_word_is_not(
    server, small, folder, monkeypatch, key, is_hidden
):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    (folder / "keys").write_text(key * 3000)
    server.play(bash("cat keys"))
    assert small().returncode == 0 and (key[:8] not in server.told(1)) == is_hidden


def test_edit_puts_no_utf_8_into_another_encoding(server, small, folder):
    (folder / "menu").write_text("café, tea", "latin-1")
    server.play(edit("tea", "thé", "menu"))
    assert small().returncode == 0 and (folder / "menu").read_text("latin-1") == "café, tea"


def test_options_are_json_or_text_and_null_leaves_one_out(server, small):
    small("--option", "temperature=0.2", "--option", "reasoning_effort=none", "--option", "n=null")
    sent = server.requests[0]
    assert (sent["temperature"], sent["reasoning_effort"], "n" in sent) == (0.2, "none", False)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"\xff\na\nb\nend", b"\xff\nx\ny\\1\nend"),
        (b"\xef\xbb\xbf\r\na\r\nb\r\n", b"\xef\xbb\xbf\r\nx\r\ny\\1\r\n"),
        (b"1\r\n2\n3\n4\na\r\nb\n\r", b"1\r\n2\n3\n4\nx\ny\\1\n\r"),
        (b"a\nb, a\nb", b"a\nb, a\nb"),
    ],
)
def test_edit_changes_only_the_text_that_it_was_given(server, small, folder, before, after):
    (folder / "file").write_bytes(before)
    server.play(edit("a\nb", "x\ny\\1", "file"))
    assert small().returncode == 0 and (folder / "file").read_bytes() == after


@pytest.fixture
def importer(copy):
    """Runs a student's program beside the copy, and gives its output."""

    def importer(lines):
        program = Path(copy).with_name("mine.py")
        program.write_text(f"from small_agent import AgentError, bash, solve\n{lines}")
        return run(program, cwd=program.parent).stdout

    return importer


def test_a_tool_is_a_function_whose_result_or_error_is_clipped_text(server, importer):
    lines = """
def shout(word: str, times: int = 1):
    "Say it often."
    if times < 0:
        raise RuntimeError(word * 99_999)
    return [word] * times

print(solve("Go", tools=[bash, shout]))
"""
    server.play(*(call("shout", word="hi", times=n) for n in (2, 99_999, -1)), "Shouted.")
    assert importer(lines) == "Shouted.\n"
    assert server.requests[0]["tools"][1]["function"] == {
        "name": "shout",
        "description": "Say it often.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string"}, "times": {"type": "integer"}},
            "required": ["word"],
        },
    }
    assert server.told(1).startswith("['hi', 'hi']") and server.told(3).startswith("RuntimeError")
    assert len(server.told(2)) < 17_000 and len(server.told(3)) < 17_000


@pytest.mark.parametrize("step", [Raw(401), call("wait"), Say(hang=event({"content": "So. "}))])
def test_an_importer_can_catch_a_refusal_or_the_end_of_the_time_and_go_on(server, importer, step):
    lines = """
import time

def wait():
    time.sleep(50)

try:
    solve("Go", tools=[wait], seconds=2)
except AgentError:
    print("caught", solve("Again", tools=[]), bash("echo plain"))
"""
    server.play(step)
    assert importer(lines).startswith("caught Done. plain") and "tools" not in server.requests[-1]


def test_a_tool_without_parameters_may_get_no_arguments_at_all(server, importer):
    server.play(Say(calls=[("today", "")]))
    importer("def today():\n    return 'Monday'\nsolve('Go', tools=[today])")
    assert server.told(1).startswith("Monday")


def test_an_edit_that_fails_halfway_loses_nothing(server, copy, folder):
    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    (folder / "file").write_text("old, and my work")
    server.play(edit("old", "#" * 50_000, "file"))
    run(copy, "--task", "Go", cwd=folder, preexec_fn=fill_the_disk)
    assert "OSError" in server.told(1) and (folder / "file").read_text() == "old, and my work"


def test_think_and_react_work_without_solve(server, importer):
    lines = """
from small_agent import react, think

hello = {"role": "user", "content": "Hello"}
print(think([hello])[0]["content"], react([hello], [bash]))
"""
    server.play("Hi.", bash("true"), "Finished.")
    assert importer(lines) == "Hi. Finished.\n"


@pytest.mark.parametrize("proxy", ["HTTP_PROXY=http", "ALL_PROXY=socks5"])
def test_a_local_server_is_not_sought_through_a_proxy(server, small, lesson, monkeypatch, proxy):
    name, scheme = proxy.split("=")
    monkeypatch.setenv(name, f"{scheme}://127.0.0.1:{closed_port()}")
    assert small("--time-limit", 10).returncode == 0
    server.play(Raw(body={"choices": [{"message": {"role": "assistant", "content": "Hello."}}]}))
    assert lesson("bare_loop", "Go").returncode == 0
