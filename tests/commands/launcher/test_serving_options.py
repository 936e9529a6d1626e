"""The options for probes, workers and drains, as people type and save them."""

import pytest

URL = "--probe http://h/"
BODY = '{"prompt": "né"}'


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (f"{URL} --probe-command true", "give one of them"),
        ("--probe-body {}", "need --probe URL"),
        (f"{URL} --probe-body {{prompt:Hi}}", "--probe-body: it is not JSON"),
        (f"{URL} --probe-body @missing", "No such file"),
        (f"{URL} --probe-body @/dev/zero", "over 1 MiB"),
        (f"{URL} --probe-body @/dev/null", "is empty"),
        (f"{URL} --probe-ca /dev/null", "is for an https:// URL"),
        ("--probe https://h/ --probe-ca /dev/null", "expected certificates in PEM format"),
        (f"{URL} --probe-header s3cret", "a name, a colon and a value"),
        (f"{URL} --probe-header Authorization: Bearer s3cret", "with the quotes"),
        (f"{URL} --probe-header 'Authorization: Bearer '", "is a variable unset?"),
        (
            f"{URL} --probe-header 'A: s3cret ${{NO_SUCH}}'",
            "${NO_SUCH}, but that variable is unset",
        ),
        (f"{URL} --probe-header 'A: s3cret\u200b'", "printable ASCII"),
        (f"{URL} --probe-header 'A: s3cret' --probe-header 'a: b'", "two values"),
        (f"{URL} --probe-header 'Content-Length: 1'", "follows from --probe-body"),
        (f"{URL} --probe-header 'Host: https://s3cret/'", "no scheme or path"),
        (f"{URL} --probe-header 'Host: [abc]'", "takes a host's name"),
        (f"{URL} --probe-header 'A: Bearer $NO_SUCH'", "$NO_SUCH, but that variable is unset"),
        ("--worker-port 70000", "--worker-port: give a port"),
        ("--worker-port 0", "--worker-port: give a port"),
        ("--worker-port {node_addr}", "may use {node_rank}"),
        ('--worker-command "\'a"', "No closing quotation"),
        ("--worker-command \"'' -x\"", "names no program"),
        ("--drain-delay 5", "add --serve"),
    ],
)
def test_a_mistake_is_named_and_no_token_is_repeated(invoke, line, complaint):
    message = " ".join(invoke(f"{line} true").split())
    assert complaint in message and "s3cret" not in message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["", "\n", "\r\n\r\n"])
def test_files_as_editors_save_them(invoke, tmp_path, encoding, newline):
    (tmp_path / "body").write_text(BODY + newline, encoding)
    (tmp_path / "headers").write_text(f"Key: s3cret \r\nOther:a:b{newline}", encoding)
    job = invoke(f"{URL} --probe-body @body --probe-header @headers true")
    assert job.readiness.probe_body == BODY.encode()
    assert job.readiness.probe_header == {"key": "s3cret", "other": "a:b"}
    assert "s3cret" not in repr(job)


def test_a_file_in_another_encoding_is_refused_by_name(invoke, tmp_path):
    (tmp_path / "body").write_text(BODY, "utf-16")
    assert "is not UTF-8" in invoke(f"{URL} --probe-body @body true")


@pytest.mark.parametrize("filler", [" ", "\t", "$", "$a", "${", "${a"])
def test_a_huge_header_is_refused(invoke, filler):
    header = f"A: s3cret{filler * 60_000}."
    message = invoke(f"{URL} --probe-header '{header}' true")
    assert "over 32768 bytes" in message and "s3cret" not in message
