"""The manual's tables, diagrams and transcripts are those of today's code."""

import hmac
import re

import msgspec
import pytest

from tests.docs import conversations, generate, pages, tables
from trio_replica import EndingKind, RefusalReason

pytestmark = pytest.mark.slow

SPECIFICATION = pages.ROOT / "docs/protocol/specification.md"
GENERATED = [page for page in pages.PAGES if generate.MARKED.search(page.read_text())]


@pytest.mark.parametrize("page", GENERATED, ids=lambda page: page.name)
def test_the_page_is_fresh(page):
    text = page.read_text()
    assert text == generate.refreshed(text), "run: python -m tests.docs.generate"


def test_every_part_is_shown():
    text = "\n".join(page.read_text() for page in GENERATED)
    assert {found["name"] for found in generate.MARKED.finditer(text)} == set(generate.PARTS)


@pytest.mark.parametrize("name", conversations.CONVERSATIONS)
def test_no_conversation_depends_on_the_seed(name):
    # Otherwise a new release of trio could make the page stale.
    show = conversations.CONVERSATIONS[name]
    assert show(seed=1) == show(seed=2) == show(seed=3)


def test_the_specification_explains_every_word_on_the_wire():
    written = generate.MARKED.sub("", SPECIFICATION.read_text())
    structs = [*tables.MESSAGES.values(), *tables.OBJECTS]
    fields = [field.encode_name for struct in structs for field in msgspec.structs.fields(struct)]
    words = {*tables.MESSAGES, *fields, *EndingKind, *RefusalReason} - {RefusalReason.OTHER}
    assert {word for word in words if f"`{word}`" not in written} == set()


def test_the_core_explains_its_own_messages_and_names_no_other():
    core, _, _ = SPECIFICATION.read_text().partition("**The core ends here.**")
    written = generate.MARKED.sub("", core)
    named = {tag for tag in tables.MESSAGES if f"`{tag}`" in written}
    assert named == {tag for tag in tables.MESSAGES if tables.layer_of(tag) == "core"}


def test_the_example_of_a_proof_can_be_worked_from_the_page_alone():
    def row(name):
        return re.search(rf"^{name}  +(.+)", SPECIFICATION.read_text(), re.MULTILINE)[1]

    mac = hmac.digest(row("secret").encode(), row("dialler's text").encode(), "sha256")
    assert mac.hex() == row("dialler's mac")
