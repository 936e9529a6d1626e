"""`help()` is the reference, so it must describe every public name, and truthfully."""

import dataclasses
import enum
import inspect
import re

import pytest

import trio_replica
from tests.docs import pages
from trio_replica import aio, blocking, launching, testing

NAMES = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (trio_replica, aio, blocking, launching, testing)
    for name in module.__all__
}
CLASSES = {name: value for name, value in NAMES.items() if inspect.isclass(value)}


def members_of(cls):
    """Its public methods and properties, with those that it inherits from our private bases."""
    members = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("trio_replica"):
            members |= vars(base)
    for name, member in members.items():
        # This finds the function inside a property, a static method or a class method.
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if not name.startswith("_") and inspect.isroutine(function):
            yield name, function


def fields_of(cls):
    if issubclass(cls, enum.Enum):
        return list(cls.__members__)
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return [field.name for field in fields if not field.name.startswith("_")]


EVERYTHING = NAMES | {
    f"{owner}.{name}": member for owner, cls in CLASSES.items() for name, member in members_of(cls)
}
FUNCTIONS = {name: value for name, value in EVERYTHING.items() if inspect.isroutine(value)}


def test_every_kind_of_member_is_found():
    kinds = "Child.wait", "Child.returncode", "Rendezvous.from_env", "testing.Node.pid"
    assert {f"trio_replica.{name}" for name in kinds} <= FUNCTIONS.keys()


@pytest.mark.parametrize("name", EVERYTHING)
def test_it_has_a_docstring_of_its_own(name):
    value = EVERYTHING[name]
    assert value.__doc__
    # A dataclass without one is given its signature instead.
    assert not value.__doc__.startswith(f"{value.__name__}(")


@pytest.mark.parametrize("name", [name for name, cls in CLASSES.items() if fields_of(cls)])
def test_a_class_describes_its_fields(name):
    """`help()` does not show a string that follows a field, so the class must speak for it."""
    cls = CLASSES[name]
    words = re.findall(r"\w+", cls.__doc__)
    assert [field for field in fields_of(cls) if field not in words] == []


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_block_claims_to_return_an_iterator(name):
    """`contextlib`'s decorators copy the generator's signature, which is not the caller's."""
    returns = str(inspect.signature(FUNCTIONS[name]).return_annotation)
    assert not re.search(r"\bAsync(Iterator|Generator)\b", returns)


def test_the_site_shows_every_public_name():
    shown = {f"{launching.__name__}.{name}" for name in launching.__all__}  # It is shown whole.
    for page in pages.ROOT.glob("docs/*/api.rst"):
        for directive, name in re.findall(r"^\.\. (\w+):: ([\w.]+)", page.read_text(), re.M):
            if directive.endswith("module"):
                module = name
            else:
                shown.add(f"{module}.{name}")
    assert shown == NAMES.keys()


def test_no_signature_shows_the_environment(monkeypatch):
    """`help()` and the site print a default's value, so `os.environ` as one would be published."""
    monkeypatch.setenv("TRIO_REPLICA_SECRET", "for our eyes only")
    signatures = {name: str(inspect.signature(value)) for name, value in FUNCTIONS.items()}
    assert [name for name, text in signatures.items() if "for our eyes only" in text] == []
