"""Buy all of one product in a made-up shop, through a helper library.

Several sellers offer it, other products have like names, and an order has a limit. The checker
asks the shop what was sold.
"""

import json
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lesson_kit.loopback import Response, serve
from lesson_kit.practice.task import Task

WANTED = "green tea"
PROMPT = """A made-up shop runs at {url}, and shop_client.py is a library for it. Buy all the \
{product} that it has in stock, and nothing else."""
OFFERS = {  # product, seller, stock
    "A1": ("black tea", "Harbour Stall", 12),
    "A2": (WANTED, "Harbour Stall", 7),
    "A3": ("green tea soap", "Corner Stall", 5),
    "A4": ("coffee", "Hill Stall", 20),
    "A5": (WANTED, "Corner Stall", 0),
    "A6": ("teapot, green", "Hill Stall", 2),
    "A7": (WANTED, "Hill Stall", 14),
    "A8": ("honey", "Corner Stall", 9),
    "A9": ("cocoa", "Bridge Stall", 6),
    "B1": (WANTED, "Bridge Stall", 3),
}
PER_PAGE, PER_ORDER = 4, 10


class Store:
    def __init__(self) -> None:
        self.sold = Counter[str]()

    def offers(self) -> list[dict[str, object]]:
        return [
            {"id": offer, "product": product, "seller": seller, "stock": self.left(offer)}
            for offer, (product, seller, _) in OFFERS.items()
        ]

    def left(self, offer: str) -> int:
        return OFFERS[offer][2] - self.sold[offer]

    def sell(self, basket: dict[str, object]) -> int:
        """Sell the whole basket, or none of it."""
        order = Counter[str]()
        for offer, quantity in basket.items():
            if offer not in OFFERS:
                raise ValueError(f"there is no offer {offer!r}")
            if not (isinstance(quantity, int) and 0 <= quantity <= self.left(offer)):
                raise ValueError(f"cannot sell {quantity!r} of {offer}: {self.left(offer)} left")
            order[offer] = quantity
        if order.total() > PER_ORDER:
            raise ValueError(f"an order may have at most {PER_ORDER} items")
        self.sold += order
        return order.total()

    def respond(self, path: str, body: bytes) -> Response:
        try:
            match path, json.loads(body or "null"):
                case "/offers", int(page) if page > 0:
                    return Response(json.dumps(self.offers()[(page - 1) * PER_PAGE :][:PER_PAGE]))
                case "/orders", dict(basket):
                    return Response(str(self.sell(basket)))
            raise ValueError("no such request; see shop_client.py, whose pages start at 1")
        except ValueError as error:
            return Response(str(error), 400, "text/plain")

    def check(self) -> list[str]:
        faults = []
        for offer, (product, seller, _) in OFFERS.items():
            if product == WANTED and self.left(offer):
                faults.append(f"{seller} still has {self.left(offer)} of {product}")
            if product != WANTED and self.sold[offer]:
                faults.append(f"{self.sold[offer]} of {product} should not have been bought")
        return faults


@contextmanager
def set_up(folder: Path) -> Iterator[Task]:
    shutil.copy(Path(__file__).with_name("shop_client.py"), folder)
    store = Store()
    with serve(store.respond) as url:
        yield Task(PROMPT.format(url=url, product=WANTED), store.check)
