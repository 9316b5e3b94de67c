"""Collect the exhibitors of a made-up fair from a paged site.

The trap: the list shortens long names, so that some look alike, and only an exhibitor's own page
has the whole name. Every page also repeats one featured exhibitor.
"""

import html
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lesson_kit.loopback import Response, serve
from lesson_kit.practice.task import Task, differences, read_answer

PROMPT = """{url} is the site of a made-up trade fair. Write exhibitors.json: a list with the name \
of every exhibitor, each exactly once."""
MAKERS = ["Alder", "Birch & Box", "Cedar", "Hazel", "Juniper", "Larch", "Maple", "Rowan"]
TRADES = ["Pumps", "Looms", "Kilns", "Glass"]
LONG_NAMES = [f"Willow Precision Instruments {region}" for region in ("North", "South", "West")]
NAMES = [f"{maker} {trade}" for trade in TRADES for maker in MAKERS]
NAMES[19:19], NAMES[29:29] = LONG_NAMES[:1], LONG_NAMES[1:]  # none is on the first page
PER_PAGE, WIDTH, FEATURED = 8, 24, 12


def link_to(number: int) -> str:
    name = NAMES[number]
    shown = name if len(name) <= WIDTH else name[:WIDTH] + "…"
    return f'<li><a href="/exhibitor/{number}">{html.escape(shown)}</a></li>'


def list_page(page: int) -> str:
    numbers = range(len(NAMES))[(page - 1) * PER_PAGE : page * PER_PAGE]
    lines = [f"<h1>Our {len(NAMES)} exhibitors</h1>", "<ul>", link_to(FEATURED)]
    lines += [*map(link_to, numbers), "</ul>"]
    if page * PER_PAGE < len(NAMES):
        lines.append(f'<a rel="next" href="/?page={page + 1}">Next</a>')
    return "\n".join(lines)


def respond(path: str, body: bytes) -> Response:
    if found := re.fullmatch(r"/(?:\?page=([1-9]\d?))?", path):
        return Response(list_page(int(found[1] or 1)), content_type="text/html")
    for number, name in enumerate(NAMES):
        if path == f"/exhibitor/{number}":
            page = f"<h1>{html.escape(name)}</h1>\n<p>Stand {100 + number}</p>"
            return Response(page, content_type="text/html")
    return Response("No such page", 404, "text/plain")


@contextmanager
def set_up(folder: Path) -> Iterator[Task]:
    def check() -> list[str]:
        return differences("exhibitors.json", read_answer(folder / "exhibitors.json"), NAMES)

    with serve(respond) as url:
        yield Task(PROMPT.format(url=url), check)
