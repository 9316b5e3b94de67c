"""What the assistant knows about its user, in SQLite: recalled by meaning, or else by words."""

import json
import math
import re
import sqlite3
from pathlib import Path
from typing import Literal

import httpx

from agent import AgentError, Client
from lesson_kit.common import show

FORMAT_VERSION = 1
RECALLED = 5
STOP_WORDS = {"a", "an", "and", "in", "is", "of", "on", "the", "to", "was"}
# Of two programs that start at once, the second waits for the first and then finds the table.
SCHEMA = f"""BEGIN IMMEDIATE;
CREATE VIRTUAL TABLE IF NOT EXISTS memories USING fts5(
    text, kind UNINDEXED, model UNINDEXED, vector UNINDEXED, tokenize = 'porter unicode61'
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;"""


class Memory:
    def __init__(self, path: Path, client: Client, embedding_model: str = "") -> None:
        self.client, self.embedding_model = client, embedding_model
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self.db = sqlite3.connect(path, isolation_level=None)  # each change is saved at once
            if not self.db.execute("SELECT 1 FROM sqlite_master").fetchone():
                self.db.executescript(SCHEMA)
            (version,) = self.db.execute("PRAGMA user_version").fetchone()
            if version != FORMAT_VERSION:
                raise AgentError(
                    f"{path} has format {version}; this lesson reads {FORMAT_VERSION}."
                )
            self.preferences()
        except sqlite3.Error as error:
            raise AgentError(f"Cannot use {path} as a memory: {error}") from None

    def remember(self, text: str, kind: Literal["preference", "fact"] = "fact") -> str:
        """Keep one sentence for later conversations: how the user likes answers, or a fact."""
        if not self.db.execute("SELECT 1 FROM memories WHERE text = ?", [text]).fetchone():
            self.db.execute("INSERT INTO memories (text, kind) VALUES (?, ?)", [text, kind])
        return "Remembered."

    def forget(self, text: str) -> str:
        """Drop a memory that is no longer true. Give its exact text."""
        deleted = self.db.execute("DELETE FROM memories WHERE text = ?", [text]).rowcount
        return "Forgotten." if deleted else "No memory has that text."

    def preferences(self) -> list[str]:
        return self._texts("kind = 'preference'")

    def recall(self, question: str) -> list[str]:
        """The facts that bear most on the question."""
        if self.embedding_model:
            try:
                return self._by_meaning(question)
            except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
                show("notice", f"No embeddings ({error}); recalling by words.")
        words = set(re.findall(r"\w+", question.lower())) - STOP_WORDS
        query = " OR ".join(f'"{word}"' for word in words) or '""'  # quoted: never query syntax
        return self._texts("kind = 'fact' AND memories MATCH ? ORDER BY rank", query)[:RECALLED]

    def _by_meaning(self, question: str) -> list[str]:
        model = self.embedding_model
        # Vectors from different models cannot be compared, so those count as missing too.
        missing = self._texts("kind = 'fact' AND model IS NOT ?", model)
        target, *vectors = self._embed([question, *missing])
        for text, vector in zip(missing, vectors, strict=True):
            update = "UPDATE memories SET model = ?, vector = ? WHERE text = ?"
            self.db.execute(update, [model, json.dumps(vector), text])
        rows = self.db.execute("SELECT text, vector FROM memories WHERE model = ?", [model])
        scores = {text: cosine(target, json.loads(vector)) for text, vector in rows}
        return sorted(scores, key=lambda text: -scores[text])[:RECALLED]

    def _embed(self, texts: list[str]) -> list[list[float]]:
        request = {"model": self.embedding_model, "input": texts}
        response = self.client.http.post("embeddings", json=request, timeout=120)
        if not response.is_success:
            raise ValueError(self.client.hide_key(f"HTTP {response.status_code}: {response.text}"))
        # Gemini leaves out an index of 0.
        items = sorted(response.json()["data"], key=lambda item: item.get("index") or 0)
        return [item["embedding"] for item in items]

    def _texts(self, condition: str, *values: str) -> list[str]:
        rows = self.db.execute(f"SELECT text FROM memories WHERE {condition}", values)
        return [text for (text,) in rows]

    def close(self) -> None:
        self.db.close()


def cosine(a: list[float], b: list[float]) -> float:
    return sum(x * y for x, y in zip(a, b, strict=True)) / (math.hypot(*a) * math.hypot(*b) or 1)
