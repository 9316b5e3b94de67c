import json
import re

import pytest
from code_act import blocks_in
from support import eventually, has_ended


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
    assert "Re-check" in server.told(3) and "tools" not in server.requests[0]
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


@pytest.mark.parametrize("reply", ["```python\nprint(1)", "Run: ```bash\nls\n```"])
def test_a_broken_fence_is_no_answer(server, lesson, reply):
    server.play(reply)
    lesson("code_act", "Go")
    assert "Nothing was run" in server.told(1)


def test_a_background_child_does_not_hold_up_a_block(server, lesson):
    server.play("```python\nimport subprocess\nsubprocess.Popen(['sleep', '60'])\nprint(7)\n```")
    lesson("code_act", "Go", "--timeout", "20")
    assert server.told(1).endswith("Result:\n7")


def test_code_gets_no_key(server, lesson, monkeypatch):
    monkeypatch.setenv("TAVILY_API_KEY", "tvly-test")
    server.play('```shell\necho "[$TAVILY_API_KEY$OPENAI_API_KEY]"\n```')
    lesson("code_act", "Go")
    assert server.told(1).endswith("Result:\n[]")
