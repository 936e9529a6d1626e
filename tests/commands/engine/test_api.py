"""The real `openai` client against three real processes."""

import json
import re
import socket
from contextlib import ExitStack

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.commands.engine.processes import MODEL, Cluster, fetch

KEY = {"Authorization": "Bearer key"}


@pytest.fixture(scope="module")
def shared():
    with Cluster() as cluster:
        flags = "--served-model-name", MODEL, "alias", "--api-key", "key", "--max-num-seqs", 200
        cluster.replica(3, *flags)
        yield cluster


@pytest.fixture
def engine(shared):
    shared.wait_for_metric("vllm:num_requests_running", 0)
    return shared


def post(engine, path, body):
    status, answer = fetch(engine.port, path, body, KEY)
    return status, json.loads(answer)


def test_models_are_listed_under_their_served_names(engine):
    assert [model.id for model in engine.client.models.list()] == [MODEL, "alias"]
    assert engine.complete(model="alias").model == "alias"


def test_a_completion_is_synthetic_and_depends_on_the_request_alone(engine):
    answer = Completion.model_validate(engine.complete().to_dict())
    (choice,) = answer.choices
    assert re.fullmatch(r"tok\d{4}( tok\d{4}){15}", choice.text)
    assert choice.finish_reason == "length"
    assert answer.usage.to_dict() == {
        "prompt_tokens": 2,
        "completion_tokens": 16,
        "total_tokens": 18,
    }
    assert engine.complete().choices[0].text == choice.text
    assert engine.complete(prompt="one three").choices[0].text != choice.text
    assert engine.complete(seed=1).choices[0].text != choice.text


@pytest.mark.parametrize(
    ("options", "reason"), [({}, "stop"), ({"max_completion_tokens": 5}, "length")]
)
def test_a_chat_is_the_same_whole_and_streamed(engine, options, reason):
    whole = ChatCompletion.model_validate(engine.chat(**options).to_dict())
    stream = engine.chat(stream=True, stream_options={"include_usage": True}, **options)
    *chunks, last = (ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream)
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == whole.choices[0].message.role == "assistant"
    assert "".join(c.delta.content for c in choices) == whole.choices[0].message.content
    assert [c.finish_reason for c in choices] == [None] * (len(choices) - 1) + [reason]
    assert whole.choices[0].finish_reason == reason
    assert (last.choices, last.usage) == ([], whole.usage)
    assert whole.usage.completion_tokens == len(whole.choices[0].message.content.split())


def test_content_parts_are_read_as_their_text(engine):
    messages = [{"role": "user", "content": [{"type": "text", "text": "one two"}]}]
    assert engine.chat(messages=messages).choices == engine.chat().choices


def test_a_stop_string_that_spans_tokens_is_never_shown(engine):
    text = engine.complete().choices[0].text
    stop = text[20:30]
    (whole,) = engine.complete(stop=stop).choices
    chunks = [chunk.choices[0] for chunk in engine.complete(stop=["absent", stop], stream=True)]
    assert whole.text == "".join(chunk.text for chunk in chunks) == text[:20]
    assert whole.finish_reason == chunks[-1].finish_reason == "stop"


def test_several_prompts_and_choices(engine):
    answer = engine.complete(prompt=["one two", "three"], n=2, max_tokens=3)
    assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in answer.choices}) == 4
    assert answer.choices[2].text == engine.complete(prompt="three", max_tokens=3).choices[0].text
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (3, 12)
    assert engine.complete(prompt=[5, 6, 7, 8]).usage.prompt_tokens == 4


def test_a_stream_is_server_sent_events_ending_in_done(engine):
    body = b'{"prompt": "x", "max_tokens": 2, "stream": true}'
    _, events = fetch(engine.port, "/v1/completions", body, KEY)
    assert re.fullmatch(rb"(data: \{.*\}\n\n){2}data: \[DONE\]\n\n", events)


def test_the_client_raises_its_own_errors(engine):
    with pytest.raises(openai.NotFoundError, match="`other` does not exist") as caught:
        engine.chat(model="other")
    assert (caught.value.type, caught.value.param) == ("NotFoundError", "model")
    with pytest.raises(openai.BadRequestError, match="32768") as caught:
        engine.complete(max_tokens=32767, stream=True)
    assert caught.value.type == "BadRequestError"
    with pytest.raises(openai.AuthenticationError):
        engine.client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.APIStatusError, match="limit of 4194304 bytes") as caught:
        engine.complete(prompt="x" * 5_000_000)
    assert caught.value.status_code == 413


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("/v1/completions", b"", 400, None),
        ("/v1/completions", b'{"prompt": ', 400, None),
        ("/v1/completions", b'{"prompt": "\xff"}', 400, None),
        pytest.param("/v1/completions", b'{"x":' + b"[" * 100_000, 400, None, id="deep"),
        ("/v1/completions", b"[]", 400, None),
        ("/v1/completions", b"{}", 400, "prompt"),
        ("/v1/completions", b'{"prompt": [1, "a"]}', 400, "prompt"),
        ("/v1/completions", b'{"prompt": "a", "max_tokens": 0}', 400, "max_tokens"),
        ("/v1/completions", b'{"prompt": "a", "n": 129}', 400, "n"),
        (
            "/v1/completions",
            b'{"prompt": "", "stream_options": {"include_usage": true}}',
            400,
            "stream_options",
        ),
        ("/v1/chat/completions", b'{"messages": []}', 400, "messages"),
        ("/v1/chat/completions", b'{"messages": [{"role": 1}]}', 400, "messages[0].role"),
        ("/health_generate?timeout_s=0", None, 400, "timeout_s"),
    ],
)
def test_errors_have_vllms_shape(engine, path, body, status, param):
    actual, answer = post(engine, path, body)
    assert answer["error"].pop("message")
    assert answer["error"].pop("type") in ("Bad Request", "BadRequestError")
    assert (actual, answer) == (status, {"error": {"param": param, "code": status}})


def test_a_missing_key_or_route_has_a_shape_of_its_own(engine):
    assert fetch(engine.port, "/v1/models") == (401, b'{"error":"Unauthorized"}')
    for path, expected in ("/v1/completions", 405), ("/generate", 404):
        status, answer = post(engine, path, None)
        assert (status, list(answer)) == (expected, ["detail"])


def test_the_routes_that_routers_call_need_no_key(engine):
    for path, body in ("/ping", None), ("/ping", b""), ("/health_generate", None):
        assert fetch(engine.port, path, body) == (200, b"")
    assert fetch(engine.port, "/version") == (200, b'{"version":"0.35.0"}')
    assert {model.owned_by for model in engine.client.models.list()} == {"vllm"}
    slots = {"block_size": "16", "num_gpu_blocks": str(200 * 32768 // 16)}
    assert engine.metric("vllm:cache_config_info", **slots) == 1


def test_tokenize_counts_as_generation_does(engine):
    _, answer = post(engine, "/tokenize", b'{"prompt": "one two one"}')
    one, two, again = answer["tokens"]
    assert one == again != two
    assert (answer["count"], answer["max_model_len"]) == (3, 32768)
    _, answer = post(engine, "/tokenize", b'{"messages": [{"role": "user", "content": "one two"}]}')
    assert answer["count"] == engine.chat().usage.prompt_tokens
    assert post(engine, "/tokenize", b'{"prompt": "a", "model": "other"}')[0] == 404
    for body in b"{}", b'{"prompt": "%s"}' % (b"a " * 140_000):
        assert post(engine, "/tokenize", body)[0] == 400


def test_continuous_usage_is_in_every_chunk_but_only_with_include_usage(engine):
    options = {"continuous_usage_stats": True}
    stream = engine.chat(stream=True, max_tokens=3, stream_options=options)
    assert [chunk.usage for chunk in stream] == [None] * 4
    options["include_usage"] = True
    stream = engine.chat(stream=True, max_tokens=3, stream_options=options)
    counts = [(chunk.usage.prompt_tokens, chunk.usage.completion_tokens) for chunk in stream]
    assert counts == [(3, 0), (3, 1), (3, 2), (3, 3), (3, 3)]


def test_a_prompt_may_fill_the_context_but_not_exceed_it(engine):
    assert engine.complete(prompt="a " * 32767, max_tokens=1).usage.total_tokens == 32768
    for words, message in (32768, "prompt has 32768 and"), (50_000, "prompt has more than that"):
        with pytest.raises(openai.BadRequestError, match=message):
            engine.complete(prompt="a " * words, max_tokens=1)


def test_metrics_count_what_was_served(engine):
    def read():
        return [
            engine.metric("vllm:prompt_tokens_total", model_name=MODEL),
            engine.metric("vllm:generation_tokens_total"),
            engine.metric("vllm:request_success_total", finished_reason="length"),
            engine.metric("vllm:time_to_first_token_seconds_count"),
        ]

    before = read()
    engine.complete(max_tokens=7)
    assert [now - then for now, then in zip(read(), before, strict=True)] == [2, 7, 1, 1]


@pytest.mark.slow
def test_200_concurrent_streams_keep_their_own_text(engine):
    prompts = [f"prompt {number}" for number in range(200)]
    expected = [
        choice.text
        for half in (prompts[:100], prompts[100:])
        for choice in engine.complete(prompt=half, max_tokens=10).choices
    ]
    with ExitStack() as stack:
        # Two requests hold every slot until all 200 streams are open and waiting.
        for _ in range(2):
            stack.enter_context(engine.complete(n=100, max_tokens=32_000, stream=True))
        streams = [engine.complete(prompt=p, max_tokens=10, stream=True) for p in prompts]
        assert engine.metric("vllm:num_requests_running") == 200
        assert engine.metric("vllm:num_requests_waiting") == 200
    assert ["".join(chunk.choices[0].text for chunk in s) for s in streams] == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_slot(engine, stream):
    aborted = engine.metric("vllm:request_success_total", finished_reason="abort")
    with send_and_never_read(engine, max_tokens=32_000, stream=stream):
        engine.wait_for_metric("vllm:num_requests_running", 1)
    engine.wait_for_metric("vllm:num_requests_running", 0)
    assert engine.metric("vllm:request_success_total", finished_reason="abort") == aborted + 1


def test_a_client_that_stops_reading_delays_nobody(engine):
    finished = engine.metric("vllm:request_success_total", finished_reason="length")
    # Over 6 MB of events, which is more than the kernel will hold.
    with send_and_never_read(engine, max_tokens=250, n=128, stream=True):
        engine.wait_for_metric("vllm:num_requests_running", 128)
        assert engine.complete(max_tokens=250).usage.completion_tokens == 250
        now = engine.metric("vllm:request_success_total", finished_reason="length")
        assert now == finished + 129


def send_and_never_read(engine, **options):
    body = json.dumps({"prompt": "x", **options})
    client = socket.create_connection(("127.0.0.1", engine.port))
    client.sendall(
        "POST /v1/completions HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer key\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    return client
