"""Why something is not ready, worded once for the job's owner and once for anyone."""

from collections.abc import Callable
from typing import NamedTuple


class Reason(NamedTuple):
    full: str  # For the log. It may quote an engine's answer or a command's output.
    public: str  # For the health port, which asks nobody who they are. It has only our own words.

    @staticmethod
    def in_our_words(text: str) -> "Reason":
        return Reason(text, text)

    def map(self, change: Callable[[str], str]) -> "Reason":
        return Reason(change(self.full), change(self.public))
