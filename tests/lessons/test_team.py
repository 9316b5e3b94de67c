import itertools

from scripted import call

PASS = '{"passed": true, "critique": ""}'
REFUSE = '{"passed": false, "critique": "Name the river."}'


def test_the_editor_sends_a_draft_back_and_then_passes_it(server, wikipedia, lesson):
    server.play(call("web_search", query="Tver"), "Note: Volga", "Draft 1", REFUSE, "Draft 2", PASS)
    done = lesson("team", "Write about Tver")
    assert (done.returncode, done.stdout) == (0, "Draft 2\n")
    assert "Note: Volga" in server.told(2) and "Name the river." in server.told(4)
    tools = [request["tools"][0]["function"]["name"] for request in server.requests[1:4]]
    assert tools == ["web_search", "count_words", "calculate"]


def test_revisions_are_bounded_and_the_last_draft_is_kept(server, lesson):
    server.play(
        call("web_search", query="Tver"), "No notes", then=itertools.cycle(["Draft", REFUSE])
    )
    done = lesson("team", "Write about Tver", "--max-revisions", "2")
    assert (done.returncode, done.stdout, len(server.requests)) == (1, "Draft\n", 8)
    assert "search service failed" in server.told(1) and "did not pass" in done.stderr


def test_the_draft_survives_an_editor_that_fails(server, lesson):
    server.play("Notes", "Draft", then=itertools.repeat(call("calculate", expression="1")))
    done = lesson("team", "Write")
    assert (done.returncode, done.stdout) == (1, "Draft\n")
