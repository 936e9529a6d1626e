"""`--config FILE.yaml`, and files that are not what they should be."""

import itertools

import pytest
import yaml

from trio_replica import Rendezvous
from trio_replica_commands.engine import config_file
from trio_replica_commands.options import CommandError

CONFIG = """\
# A comment, café.
model: from/file
served-model-name: [one, two]
port: 1
nnodes: 2
node_rank: 1
tensor-parallel-size: 2
headless: true
enforce-eager: false
hf-overrides: {a: [1]}
"""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_config_file_gives_flags_and_the_command_line_wins(parse, tmp_path, encoding, newline):
    (path := tmp_path / "engine.yaml").write_text(CONFIG, encoding, newline=newline)
    settings = parse(f"serve --config {path}")
    assert (settings.options.model, settings.options.served_names, settings.options.port) == (
        "from/file",
        ("one", "two"),
        1,
    )
    assert settings.placement.rendezvous == Rendezvous("127.0.0.1:29501", 1, 2)
    settings = parse(f"serve m --port 2 --served-model-name three -n 4 -tp 4 --config {path}")
    assert (settings.options.model, settings.options.served_names, settings.options.port) == (
        "m",
        ("three",),
        2,
    )
    assert settings.placement.rendezvous.nnodes == 4
    assert parse(f"serve m --config={path}").options.port == 8000  # as in both engines


def test_a_config_file_can_select_sglang(parse, tmp_path):
    (path := tmp_path / "engine.yml").write_text("model-path: m\nenable-metrics: true\n")
    settings = parse(f"--config {path}")
    assert (settings.options.model, settings.options.port, settings.options.enable_metrics) == (
        "m",
        30000,
        True,
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "expected a line for each flag"),
        (b"- port\n", "expected a line for each flag"),
        (b"--port: 1\n", "'--port' is no flag's name"),
        (b"port: 1\napi-key: sesame: x\n", "line 2"),
        (b"api-key:\xc2\xa0sesame\nport: 1\n", "a no-break space follows `api-key:`"),
        (b"model: caf\xe9\n", "expected YAML in UTF-8"),
        (b"port: eighty\n", "--port: give a whole number"),
    ],
)
def test_a_bad_config_file_is_refused_without_showing_its_keys(parse, tmp_path, content, message):
    (path := tmp_path / "engine.yaml").write_bytes(content)
    with pytest.raises(CommandError) as caught:
        parse(f"m --config {path}")
    assert message in str(caught.value)
    assert "sesame" not in str(caught.value)


def test_aliases_and_merges_of_an_ordinary_size_are_read(parse, tmp_path):
    (path := tmp_path / "engine.yaml").write_text(
        "<<: {port: 0x10, model: &name m}\n"
        "served-model-name: [*name, other]\n"
        "hf-overrides: {rope_scaling: null, 2024-01-01: [*name]}\n"
    )
    options = parse(f"--config {path}").options
    assert (options.port, options.served_names) == (16, ("m", "other"))


def test_the_command_line_wins_under_any_name_and_the_file_beats_a_variable(parse, tmp_path):
    (path := tmp_path / "engine.yaml").write_text("model-path: m\nsim-load-time: [1, 2@0]\n")
    settings = parse(f"--model n --config {path}", TRIO_REPLICA_SIM_LOAD_TIME="3")
    assert (settings.options.model, settings.faults.sim_load_time) == ("n", 2)


def chain(first, template, levels, copies):
    """Each line puts `copies` aliases of the line before into `template`."""
    lines = [f"a0: &a0 {first}"]
    for level in range(1, levels):
        lines.append(f"a{level}: &a{level} " + template % ",".join([f"*a{level - 1}"] * copies))
    return "\n".join(lines)


TOO_LONG = "aliases make this longer than the limit of 64 KiB"
TOO_DEEP = "nested more than 32 deep"
# To write these out, or to convert them, could take minutes or gigabytes.
TOO_MUCH = {
    "nested aliases": (chain("x", "[%s]", 12, 9), TOO_LONG),
    "nested aliases of nothing": (chain("[]", "[%s]", 12, 9), TOO_LONG),
    "nested merges": (chain("{x: 1}", "{<<: [%s]}", 12, 9), TOO_LONG),
    "aliases of a long text": (chain("x" * 30_000, "[%s]", 2, 1000), TOO_LONG),
    "a list in itself": ("port: 1\nmodel: &a [*a]", "line 2: this value contains an alias of"),
    "a merge of itself": ("&a {<<: *a}", "an alias of itself"),
    "deep lists": ("a: " + "[" * 40 + "]" * 40, TOO_DEEP),
    "very deep lists": ("a: " + "[" * 30_000 + "]" * 30_000, TOO_DEEP),
    "very deep blocks": ("a:\n" + "- " * 30_000, TOO_DEEP),
    "deep aliases": (chain("x", "[%s]", 100, 1), TOO_DEEP),
    "a huge integer": ("port: " + "9" * 50_000, "line 1: a number has over 100 digits"),
    "a huge hexadecimal": ("port: 0x" + "f" * 50_000, "over 100 digits"),
    "a huge number in base 60": ("port: 1" + ":1" * 25_000 + ".0", "over 100 digits"),
    "a huge file": ("#" * 5_000_000, "the file is over the limit of 64 KiB"),
}
REFUSALS = {
    **TOO_MUCH,
    "a huge key": ("? -" + "x" * 50_000 + "\n: 1", "is no flag's name"),
    "a huge tag": ("model: !" + "x" * 50_000 + " m", "a constructor for the tag"),
    "no value": ("model:\nport: 1", "'model' lacks a value"),
    "null for an ignored flag": ("dtype: null", "'dtype' lacks a value"),
    "no value in a list": ("api-key:\n- sesame\n-\n", "'api-key' lacks a value"),
    "a structure": ("model: {name: sesame}", "'model' takes text or a number"),
    "no such date": ("port: 1\nmodel: 2024-13-01", "line 2: this is no valid timestamp"),
    "a wrong tag": ("api-key: !!bool sesame", "no valid bool"),
    "another wrong tag": ("api-key: !!int sesame", "no valid int"),
}


@pytest.mark.parametrize(("content", "cause"), REFUSALS.values(), ids=REFUSALS)
def test_a_refusal_is_short_and_names_the_cause(parse, tmp_path, content, cause):
    (path := tmp_path / "engine.yaml").write_text(content)
    with pytest.raises(CommandError) as caught:
        parse(f"m --config {path}")
    message = str(caught.value)
    assert cause in message
    assert len(message) < 700 and "sesame" not in message
    assert caught.value.exit_code == 1


@pytest.mark.parametrize(("content", "cause"), TOO_MUCH.values(), ids=TOO_MUCH)
def test_too_much_is_refused_after_bounded_work_with_no_value_built(
    parse, tmp_path, monkeypatch, content, cause
):
    limit, visits = 64 * 1024, itertools.count(1)
    real_load, real_measure = yaml.load, config_file._measure

    def load(stream, loader):
        assert len(stream.getvalue()) <= limit
        return real_load(stream, loader)

    def measure(node, ancestors):
        # Up to the limit for the lines that fit, and as much again for the one that does not.
        assert next(visits) <= 2 * limit
        return real_measure(node, ancestors)

    monkeypatch.setattr(yaml, "load", load)
    monkeypatch.setattr(config_file, "_measure", measure)
    monkeypatch.setattr(
        yaml.SafeLoader, "construct_document", lambda *_: pytest.fail("it builds the values")
    )
    (path := tmp_path / "engine.yaml").write_text(content)
    with pytest.raises(CommandError, match=cause):
        parse(f"m --config {path}")
