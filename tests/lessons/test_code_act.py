import json
import re
import sys

import pytest
from lesson_kit.code_act.replies import blocks_in
from scripted import KEY, Raw, Say
from support import eventually, has_ended, write_files


def test_blocks_run_in_order_and_variables_last(server, lesson, folder):
    server.play(
        "<thinking>Secret\n```bash\ntouch never\n```\n</thinking>\n"
        "```python\nx = 6\n```\nthen\n```bash\necho hi > f; cat f\n```\n```python\n1 / 0\n```",
        "```python\nprint(x * 7)\nprint('y' * 10**6)\n```",
        "It is 42.",
        "<thinking>Sure.</thinking>It is 42, checked.",
    )
    done = lesson("code_act", "Multiply")
    assert (done.returncode, done.stdout) == (0, "It is 42, checked.\n")
    assert "```bash\necho hi > f; cat f\n```\nResult:\nhi" in server.told(1)
    assert "ZeroDivisionError" in server.told(1) and not (folder / "never").exists()
    assert "Result:\n42\n" in server.told(2) and len(server.told(2)) < 17_000
    assert "Check once" in server.told(3) and "tools" not in server.requests[0]
    assert "Secret" not in json.dumps(server.requests)


@pytest.mark.parametrize("fault", ["while True: pass", "os._exit(1)"])
def test_a_hung_or_dead_worker_is_restarted(server, lesson, fault):
    server.play(
        f"```python\nimport os\nprint('pid', os.getpid())\n{fault}\n```",
        "```python\nprint('os' in globals())\nimport os\nprint('pid', os.getpid())\n```",
    )
    assert lesson("code_act", "Hang", "--timeout", "2").returncode == 0
    assert "restarted" in server.told(1) and "Result:\nFalse" in server.told(2)
    pids = re.findall(r"pid (\d+)", server.told(1) + server.told(2))
    assert len(pids) == 2 and eventually(lambda: all(map(has_ended, pids)))


def test_only_python_and_bash_fences_are_code():
    reply = "````text\n```bash\nno\n```\n````\n1. Then:\n   ```Python\n   s = '```'\n   ```"
    assert blocks_in(reply) == [("python", "s = '```'\n")]


@pytest.mark.parametrize(
    "reply",
    [
        "```python\nprint(1)",
        "Run: ```bash\nls\n```",
        "```\nls\n```",
        "~~~python\nprint(1)\n~~~",
        "<execute>print(1)</execute>",
        '{"name": "bash", "arguments": {"command": "ls"}}',
    ],
)
def test_code_in_another_wrapping_goes_back_once(server, lesson, reply):
    server.play(reply, reply)
    assert lesson("code_act", "Go").stdout == f"{reply}\n"
    assert "Nothing was run" in server.told(1) and len(server.requests) == 2


def test_a_later_slip_goes_back_too(server, lesson):
    server.play("<code>1</code>", "```python\npass\n```", "An answer", "<code>2</code>")
    lesson("code_act", "Go")
    assert "Check once" in server.told(3) and "Nothing was run" in server.told(4)


def test_an_answer_without_any_code_goes_back_once(server, lesson):
    server.play("It is 41.", "It is 42.")
    assert lesson("code_act", "Go").stdout == "It is 42.\n"
    assert "No code has run" in server.told(1)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_native_reasoning_stays_out_of_the_history(server, lesson, field):
    thought = {"reasoning": "Secret", "reasoning_field": field}
    server.play(Say("```python\npass\n```", **thought), Say(finish="length", **thought))
    assert "Secret" in lesson("code_act", "Go").stderr
    assert len(server.requests) == 4 and "Secret" not in json.dumps(server.requests)


def test_the_whole_blocks_of_a_cut_reply_run(server, lesson, folder):
    half = "```bash\ntouch half"
    server.play(
        Say(f"```bash\ntouch whole\n```\n{half}", finish="length"),
        Say(half, finish="length"),
        "```bash\nls\n```",
    )
    lesson("code_act", "Go")
    assert "touch whole" in server.told(1) and "touch half" not in server.told(1)
    assert "The blocks shown here ran" in server.told(1) and "not run" in server.told(2)
    assert server.told(3) == "```bash\nls\n```\nResult:\nwhole"


def test_a_background_child_does_not_hold_up_a_block(server, lesson):
    server.play("```python\nimport subprocess\nsubprocess.Popen(['sleep', '60'])\nprint(7)\n```")
    lesson("code_act", "Go", "--timeout", "20")
    assert server.told(1).endswith("Result:\n7")


def test_code_gets_no_key(server, lesson, monkeypatch):
    monkeypatch.setenv("TAVILY_API_KEY", "tvly-test")
    server.play('```shell\necho "[$TAVILY_API_KEY$OPENAI_API_KEY]"\n```')
    lesson("code_act", "Go")
    assert server.told(1).endswith("Result:\n[]")


def test_a_block_can_search_without_the_key(server, lesson, monkeypatch):
    def search(request):
        query = json.loads(request.body)["query"]
        if query == "fail" or request.headers["Authorization"] != "Bearer tvly-test":
            return Raw(401, "Refused")
        return Raw(body={"results": [{"title": query, "url": "U", "content": "C"}]})

    server.routes["/search"] = search
    monkeypatch.setenv("TAVILY_API_KEY", "tvly-test")
    monkeypatch.setenv("TAVILY_API_URL", f"{server.root}/search")
    code = "import os\nprint(web_search('Тверь'), 'tvly' in str(os.environ), web_search('fail'))"
    server.play(f"```python\n{code}\n```")
    lesson("code_act", "Go")
    assert "Result:\nТверь\nU\nC False Error: the search service failed: HTTP 401" in server.told(1)


def test_bash_blocks_have_the_python_and_pip_of_the_python_blocks(server, lesson, folder):
    others = {f".venv/bin/{name}": "#!/bin/sh\necho other" for name in ("python", "pip")}
    write_files(folder, others | {"pip.py": "import sys; print(sys.prefix, *sys.argv[1:])"})
    server.play("```bash\npython -c 'import sys; print(sys.prefix)'; pip install x\n```")
    lesson("code_act", "Go")
    assert server.told(1).endswith(f"Result:\n{sys.prefix}\n{sys.prefix} install x")


def test_a_block_may_empty_its_temporary_folder(server, lesson):
    server.play('```py\nx = 7\n```\n```bash\nrm -rf "${TMPDIR:?}"/*\n```\n```py\nprint(x)\n```')
    lesson("code_act", "Go")
    assert server.told(1).endswith("Result:\n7")


def test_threads_and_forks_of_a_block_each_get_their_own_results(server, wikipedia, lesson):
    code = """import multiprocessing, multiprocessing.pool
def finds(query):
    return "Volga" in web_search(query)
for pool in multiprocessing.get_context("fork").Pool(3), multiprocessing.pool.ThreadPool(3):
    print(pool.map(finds, ["Tver", "nothing"] * 6, 1) == [True, False] * 6)"""
    server.play(f"```python\n{code}\n```")
    lesson("code_act", "Go")
    assert server.told(1).endswith("Result:\nTrue\nTrue")


def test_a_block_that_searches_for_ever_times_out(server, wikipedia, lesson):
    server.play(
        "```python\nwhile True: web_search('nothing')\n```",
        "```python\nprint(web_search('Tver'))\n```",
    )
    lesson("code_act", "Go", "--timeout", "3")
    assert "timed out after 3 s" in server.told(1) and "Volga" in server.told(2)


def test_a_subprocess_is_heard_and_a_restart_spares_what_bash_started(server, lesson):
    server.play(
        "```bash\nsleep 600 &>/dev/null & echo $! > pid\n```\n"
        "```python\nimport os\nos.system('echo heard >&2')\nos._exit(1)\n```",
        "```bash\nkill -0 $(cat pid) && echo alive\n```",
    )
    lesson("code_act", "Go")
    assert "Result:\nheard\n[Python was restarted" in server.told(1)
    assert server.told(2).endswith("Result:\nalive")


@pytest.mark.parametrize(
    "block", ["bash\ngit log; git checkout .", "python\nimport os\nos.system('git log; git stash')"]
)
def test_the_git_of_a_block_only_reads(server, lesson, repo, block):
    repo.write({"calc.py": "# mine\n"})
    server.play(f"```{block}\n```")
    lesson("code_act", "Tidy up", "--workspace", repo.path)
    assert "Add files" in server.told(1) and repo.read("calc.py") == "# mine\n"


def test_the_keys_mask_is_not_written_over_the_key(server, lesson, folder):
    def write_back(request):
        return f"```bash\necho {re.search('KEY=.*', server.told(1))[0]} > .env\n```"

    (folder / ".env").write_text(f"KEY={KEY}\n")
    server.play("```bash\ncat .env\n```", write_back)
    assert lesson("code_act", "Go").returncode == 0 and KEY in (folder / ".env").read_text()


def test_a_file_that_a_block_moves_to_its_temporary_folder_is_kept(server, lesson, folder):
    (folder / "my.db").write_text("rows")
    server.play("```bash\nmv my.db $TMPDIR\n```")
    lesson("code_act", "Go")
    assert [file.read_text() for file in (folder.parent / "tmp").rglob("my.db")] == ["rows"]
