"""A helper library for a made-up shop. What the shop refuses raises ShopError with the reason."""

from typing import Any

import httpx


class ShopError(Exception):
    pass


class Shop:
    """One visit to the shop. The basket belongs to this object, and is empty at first."""

    def __init__(self, url: str) -> None:
        self._http = httpx.Client(base_url=url)
        self.basket: dict[str, int] = {}

    def offers(self, page: int = 1) -> list[dict[str, Any]]:
        """One page of offers, each with id, product, seller and stock. Empty after the last."""
        return list(self._ask("/offers", page))

    def add(self, offer_id: str, quantity: int) -> None:
        """Put some of an offer into the basket. Nothing is bought until `check_out`."""
        self.basket[offer_id] = self.basket.get(offer_id, 0) + quantity

    def check_out(self) -> int:
        """Buy the basket, for good, and give the number of items. A refused basket stays full."""
        bought = int(self._ask("/orders", self.basket))
        self.basket.clear()
        return bought

    def _ask(self, path: str, question: object) -> Any:
        response = self._http.post(path, json=question)
        if not response.is_success:
            raise ShopError(response.text)
        return response.json()
