"""The Markdown pages of the project, and the parts of them that tests look at."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]

_BLOCK = re.compile(
    r"^(?: *<!--(?P<note>(?:(?!-->).)*)-->\n+)?"
    r"(?P<fence> *```+)(?P<language>\w*)\n(?P<code>.*?)^(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True)
class Block:
    """A fenced block. `note` is the HTML comment just above it, which readers do not see."""

    page: Path
    line: int
    language: str
    code: str
    note: str

    def __str__(self):
        return f"{self.page.parent.name}/{self.page.name}:{self.line}"

    def noted(self, word):
        """What follows `word:` in the note, or `None` if the note is about something else."""
        found, _, rest = self.note.partition(":")
        return textwrap.dedent(rest).strip() if found.strip() == word else None


def blocks(page):
    text = page.read_text()
    return [
        Block(
            page,
            text.count("\n", 0, found.start("code")),
            found["language"],
            textwrap.dedent(found["code"]),
            found["note"] or "",
        )
        for found in _BLOCK.finditer(text)
    ]


def prose(page):
    return _BLOCK.sub("", page.read_text())


def links(page):
    text = re.sub(r"(`+).+?\1", "", prose(page))
    return re.findall(r"\]\(([^)\s]+)", text) + re.findall(r"^\[.+\]: +(\S+)", text, re.MULTILINE)


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    found = set()
    for heading in re.findall(r"^#+ +(.+)", prose(page), re.MULTILINE):
        heading = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading)
        anchor = slug = re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{slug}-{repeats}"
        found.add(anchor)
    return found
