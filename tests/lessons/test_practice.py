import json
import re

import pytest
from lesson_kit.practice import staff
from scripted import Raw

GROUPS = {
    "engineering": ["S03", "S04", "S08", "S11", "S13", "S18"],
    "design": ["S01", "S05", "S07", "S12", "S15", "S17"],
    "finance": ["S02", "S06", "S09", "S10", "S14", "S16"],
}
SORT = f"""import json
groups = {GROUPS}
if careless:
    groups["engineering"].append(groups["finance"].pop(0))
json.dump(groups, open("groups.json", "w"))"""
COLLECT = """import html, httpx, json, re
names, path = {}, ["/"]
while path:
    page = httpx.get(url + path[0]).text
    names |= dict(re.findall('href="(/exhibitor/.*?)">(.*?)<', page))
    path = re.findall('rel="next" href="(.*?)"', page)
for path, name in names.items():
    if name.endswith("…") and not careless:
        names[path] = re.search("<h1>(.*)</h1>", httpx.get(url + path).text)[1]
json.dump([html.unescape(name) for name in names.values()], open("exhibitors.json", "w"))"""
BUY = """from shop_client import Shop
shop = Shop(url)
for offer in shop.offers(1) + ([] if careless else shop.offers(2) + shop.offers(3)):
    if offer["product"] == "green tea" or careless and "green tea" in offer["product"]:
        for _ in range(offer["stock"]):
            shop.add(offer["id"], 1)
            shop.check_out()"""
PLAN = '{"steps": [{"goal": "Do it"}]}'
RIGHT = {"staff": SORT, "exhibitors": COLLECT, "shop": BUY}


@pytest.fixture
def practise(server, lesson):
    def play(name, code, careless=False):
        def block(request):
            url = "".join(re.findall(r"http://[\d.:]+", request["messages"][1]["content"]))
            return f"```python\nurl, careless = {url!r}, {careless}\n{code}\n```"

        server.play(PLAN, block)
        done = lesson("practice", name, "--workspace", "here", "--timeout", "30")
        return done.returncode, done.stdout.splitlines()[-1]

    return play


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_answer_passes(practise, name):
    assert practise(name, RIGHT[name]) == (0, "PASS: the checker found nothing wrong")


@pytest.mark.parametrize(
    ("name", "faults"),
    [
        ("staff", ["engineering should not have ['S02']", "finance lacks ['S02']"]),
        ("exhibitors", ["lacks ['Willow Precision Instruments North'", "repeats"]),
        ("shop", ["5 of green tea soap should not", "Hill Stall still has 14"]),
    ],
)
def test_a_careless_answer_fails_with_its_faults(practise, name, faults):
    status, verdict = practise(name, RIGHT[name], careless=True)
    assert status == 1 and verdict.startswith("FAIL") and all(f in verdict for f in faults)


@pytest.mark.parametrize(
    ("answer", "fault"),
    [("{", "not JSON"), ("[]", "the keys"), (json.dumps(GROUPS | {"design": [[]]}), "of strings")],
)
def test_an_answer_of_the_wrong_form_is_a_fault(folder, answer, fault):
    with staff.set_up(folder) as task:
        (folder / "groups.json").write_text(answer)
        assert fault in task.verdict()[1]


def test_a_refused_order_buys_nothing(server, practise):
    code = "import shop_client\nshop = shop_client.Shop(url)\nshop.add('A7', 14)\nshop.check_out()"
    assert "Hill Stall still has 14" in practise("shop", code)[1]
    assert "at most 10 items" in server.told(2)


def test_a_planner_that_gives_up_still_gets_a_verdict(server, lesson):
    server.play(Raw(401, "no"))
    done = lesson("practice", "staff", "--workspace", ".")
    assert (done.returncode, done.stdout) == (1, "FAIL: groups.json was not written\n")
    assert "is not empty" in lesson("practice", "staff", "--workspace", ".").stderr
