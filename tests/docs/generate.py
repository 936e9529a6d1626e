"""Bring the generated parts of the manual up to date: python -m tests.docs.generate

A page asks for one with `<!-- generated: NAME -->`, followed by `<!-- end -->`.
"""

import logging
import re
from functools import partial

from tests.docs import conversations, pages, sessions, tables

PARTS = {
    **tables.TABLES,
    **conversations.CONVERSATIONS,
    **{name: partial(sessions.transcript, name) for name in sessions.SESSIONS},
}
MARKED = re.compile(r"^(<!-- generated: (?P<name>\S+) -->\n).*?^<!-- end -->$", re.M | re.S)


def refreshed(text):
    return MARKED.sub(lambda old: f"{old[1]}\n{PARTS[old['name']]()}\n\n<!-- end -->", text)


def main():
    logging.disable()
    for page in pages.PAGES:
        old = page.read_text()
        if (new := refreshed(old)) != old:
            page.write_text(new)
            print(f"updated {page.relative_to(pages.ROOT)}")


if __name__ == "__main__":
    main()
