"""Where SGLang's API differs from vLLM's, against a real process."""

import json

import openai
import pytest

from tests.commands.engine.processes import MODEL, Cluster, fetch

KEY = {"Authorization": "Bearer key"}


@pytest.fixture(scope="module")
def engine():
    with Cluster() as cluster:
        process = cluster.sglang(0, 1, cluster.port, "--api-key", "key", "--enable-metrics")
        process.wait_for_log("serves the API")
        yield cluster


def ask(engine, path, **body):
    status, answer = fetch(engine.port, path, json.dumps(body).encode() if body else None, KEY)
    return status, json.loads(answer)


def test_errors_are_flat_except_at_generate(engine):
    status, answer = ask(engine, "/v1/completions", prompt="a", max_tokens=40_000)
    assert "32768" in answer.pop("message")
    assert answer == {"object": "error", "type": "BadRequestError", "param": None, "code": status}
    assert ask(engine, "/generate", stream=False) == (
        400,
        {"error": {"message": "give either text or input_ids"}},
    )
    assert ask(engine, "/generate", text=1)[1]["object"] == "error"


def test_any_model_name_is_accepted(engine):
    assert engine.complete(model="other").choices == engine.complete().choices


def test_the_key_guards_all_but_health_and_metrics(engine):
    paths = "/ready", "/metrics", "/ping", "/server_info", "/generate"
    assert [fetch(engine.port, path)[0] for path in paths] == [200, 200, 401, 401, 401]
    with pytest.raises(openai.AuthenticationError):
        engine.client.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize("prefix", ["/", "/get_"])
def test_routers_can_ask_what_it_is(engine, prefix):
    _, model = ask(engine, f"{prefix}model_info")
    assert (model["model_path"], model["is_generation"]) == (MODEL, True)
    _, server = ask(engine, f"{prefix}server_info")
    expected = {"served_model_name": MODEL, "version": "1.0.1", "tp_size": 1, "dp_size": 1}
    assert expected.items() <= server.items()
    assert "key" not in server.values()


def test_generate_gives_a_completions_text_with_its_ids(engine):
    _, answer = ask(engine, "/generate", text="one two")
    assert answer["text"] == engine.complete(max_tokens=128).choices[0].text
    assert answer["text"].split() == [f"tok{number:04}" for number in answer["output_ids"]]
    assert answer["meta_info"]["finish_reason"] == {"type": "length", "length": 128}

    stop = answer["text"].split()[2]
    _, answer = ask(engine, "/generate", text="one two", sampling_params={"stop": stop})
    assert answer["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}


def test_generate_answers_a_batch_with_a_list(engine):
    short = {"max_new_tokens": 1}
    _, answers = ask(engine, "/generate", input_ids=[[1, 2], [3]], sampling_params=short)
    assert [answer["meta_info"]["prompt_tokens"] for answer in answers] == [2, 1]
    _, single = ask(engine, "/generate", input_ids=[3], sampling_params=short)
    assert single["text"] == answers[1]["text"]


def test_each_event_of_generate_repeats_the_text_so_far(engine):
    body = {"text": "one two", "stream": True, "sampling_params": {"max_new_tokens": 16}}
    _, stream = fetch(engine.port, "/generate", json.dumps(body).encode(), KEY)
    *events, done = (line.removeprefix(b"data: ") for line in stream.splitlines() if line)
    words = engine.complete().choices[0].text.split()
    for event in map(json.loads, events):
        count = event["meta_info"]["completion_tokens"]
        assert event["text"].split() == words[:count]
        assert (event["meta_info"]["finish_reason"] is None) == (count < 16)
    assert (count, done) == (16, b"[DONE]")


def test_continuous_usage_needs_no_include_usage(engine):
    options = {"continuous_usage_stats": True}
    stream = engine.complete(stream=True, max_tokens=3, stream_options=options)
    assert [chunk.usage.completion_tokens for chunk in stream] == [1, 2, 3]


def test_metrics_have_sglangs_names(engine):
    engine.complete()
    before = engine.metric("sglang:generation_tokens_total", is_streaming="false")
    engine.complete(max_tokens=7)
    assert engine.metric("sglang:generation_tokens_total", is_streaming="false") == before + 7
    with engine.endless_stream():
        assert engine.metric("sglang:num_running_reqs", model_name=MODEL, tp_rank="0") == 1
        assert engine.metric("sglang:num_queue_reqs") == 0
        assert 0 < engine.metric("sglang:token_usage") < 1
    engine.wait_for_metric("sglang:num_aborted_requests_total", 1)
    assert b"vllm:" not in fetch(engine.port, "/metrics")[1]
