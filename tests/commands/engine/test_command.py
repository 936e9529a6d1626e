"""From a real engine's command line to this rank's settings."""

import math

import pytest
import trustme

from tests.commands.invoking import invoke
from trio_replica import Rendezvous
from trio_replica_commands.options import CommandError

VLLM_WORKER = "serve m --nnodes 4 --node-rank 2 --headless"


@pytest.mark.parametrize(
    ("line", "rendezvous", "host", "port"),
    [
        ("", Rendezvous("", 0, 1), None, 8000),
        (VLLM_WORKER, Rendezvous("127.0.0.1:29501", 2, 4), None, 8000),
        (
            "serve m --nnodes=2 --node_rank=0 --master_addr n0 --master-port 7 --port 0 "
            "--host '[::1]' --distributed-timeout-seconds 9",
            Rendezvous("n0:7", 0, 2, 9),
            "::1",
            0,
        ),
        (
            "m -n3 -r 1 -dcp 2 --headless --master-addr fd00::1",
            Rendezvous("[fd00::1]:29501", 1, 3),
            None,
            8000,
        ),
        (
            "-m sglang.launch_server --model m --nnodes 2 --node-rank 1 --nccl-init-addr n0:5000",
            Rendezvous("n0:5000", 1, 2),
            "127.0.0.1",
            30000,
        ),
        (
            "serve --model-path m --nnodes 2 --dist-init-addr n0:5000 --dist-timeout 5 --port 1",
            Rendezvous("n0:5000", 0, 2, 5),
            "127.0.0.1",
            1,
        ),
    ],
)
def test_either_engines_flags_and_defaults(parse, line, rendezvous, host, port):
    settings = parse(line)
    assert (settings.placement.rendezvous, settings.options.host, settings.options.port) == (
        rendezvous,
        host,
        port,
    )


@pytest.mark.parametrize(
    "line",
    [
        "serve m -tp 8 --seed -1 --enforce-eager --lora-modules a=b c=d --port 1",
        "serve m --hf-overrides '{\"a\": [1]}' -O3 -cc.mode=3 --chat-template '--a b' --port 1",
        "serve --port 1 m",
        "serve --dtype auto m --port 1",
        "serve --trust-remote-code m --port 1",
        "serve --dtype=auto --port 1 -- m",
        "-m vllm.entrypoints.openai.api_server --enable-x y --model m --port 1",
    ],
)
def test_other_flags_are_ignored_with_or_without_values(parse, line):
    settings = parse(line)
    assert (settings.options.model, settings.options.served_names, settings.options.port) == (
        "m",
        ("m",),
        1,
    )


@pytest.mark.parametrize(("program", "dialect"), [("vllm", "vLLM"), ("sglang", "SGLang")])
def test_the_programs_name_chooses_the_engine(parse, program, dialect):
    settings = parse(f"{program} serve m")
    assert (settings.dialect, settings.options.model) == (dialect, "m")


def test_a_program_has_a_version_and_help():
    assert invoke("engine", "vllm", "--version").stdout == "0.35.0\n"
    assert "--sim-once" in invoke("engine", "vllm", "--help").stdout


def test_the_scheduler_is_read_only_without_multi_node_flags(parse):
    pod = {"LWS_WORKER_INDEX": "1", "LWS_GROUP_SIZE": "2", "LWS_LEADER_ADDRESS": "n0"}
    assert parse("m", **pod).placement.rendezvous == Rendezvous("n0", 1, 2)
    assert parse("m --nnodes 2 --master-addr n0", **pod).placement.rendezvous == Rendezvous(
        "n0:29501", 0, 2
    )


@pytest.mark.parametrize(("text", "tokens"), [("9", 9), ("1.5k", 1500), ("2K", 2048)])
def test_context_lengths(parse, text, tokens):
    assert parse(f"--max-model-len {text}").options.max_model_len == tokens


def test_credentials_reach_the_rank(parse, tmp_path):
    (tmp_path / "secret").write_text("hush\n")
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca")
    line = f"{VLLM_WORKER} --secret-file {tmp_path}/secret --tls-ca {tmp_path}/ca"
    settings = parse(line, VLLM_API_KEY="key")
    assert (settings.security.secret, settings.options.api_key) == (b"hush", ("key",))
    assert settings.tls.cert_store_stats()["x509_ca"] == 1


@pytest.mark.parametrize(
    ("flags", "variable", "seconds"),
    [
        ("", "", 0),
        ("", "5", 5),
        ("--sim-load-time 3", "5", 3),
        ("", "5@1,3", 0),
        ("", "1 5@1-2", 5),
        ("--sim_load_time=1 --sim-load-time inf@2 --sim-load-time 7@0", "", math.inf),
    ],
)
def test_sim_values_can_be_aimed_at_ranks(parse, flags, variable, seconds):
    settings = parse(f"{VLLM_WORKER} {flags}", TRIO_REPLICA_SIM_LOAD_TIME=variable)
    assert settings.faults.sim_load_time == seconds


@pytest.mark.parametrize(
    ("value", "on"), [("", True), ("1", True), ("false", False), ("@2", True), ("true@1", False)]
)
def test_sim_switches(parse, value, on):
    assert parse(f"{VLLM_WORKER} --sim-never-join {value} --port 1").faults.sim_never_join is on


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve m --nnodes 2 --node-rank 1", "needs --headless"),
        ("serve m --nnodes 2 --headless", "nobody would serve"),
        ("serve m --node-rank 1 --headless", "out of range for --nnodes 1"),
        ("serve m --nnodes 2 --master-addr n0:5000", "--master-addr takes a host"),
        ("serve m --nnodes 2 --master-addr ''", "--master-addr takes a host"),
        ("serve m --nnodes 2 --node-rank ''", "--node-rank"),
        ("serve m --master-addr --nnodes 2", "--master-addr needs a value"),
        ("serve m --port ''", "--port: give a whole number"),
        ("serve m --headless=false", "--headless takes no value"),
        ("serve m n", "expected one model"),
        ("serve ''", "cannot be a model's name"),
        ("--model-path m --nnodes 2", "needs --dist-init-addr"),
        ("--model-path m --headless", "--headless is vLLM's and --model-path is SGLang's"),
        ("m -tp 3 --nnodes 2", "must divide the number of GPUs, which is 3"),
        ("m -tp 3 -pp 3 -dp 2 -n 4", "must divide the number of GPUs, which is 18"),
        ("--model-path m --tp 3 --data-parallel-size 2 --nnodes 2 --dist-init-addr n:1", "is 3"),
        ("m -dp 2 --data-parallel-external-lb", "--data-parallel-external-lb asks for external"),
        ("m -dp 2 -dpn 1", "-dpn asks for external load balancing"),
        ("m -dp 4 -dpl 2 --data_parallel_hybrid_lb", "--data-parallel-hybrid-lb asks for hybrid"),
        ("m -dp 4 -dpl 2 -dpr 2", "without --headless asks for hybrid"),
        ("m -dp 4 -dpl 2 -dpr 3 --headless", "goes beyond --data-parallel-size 4"),
        ("m -dp 4 -dpl 0 --headless", "must be above 0"),
        ("m -dp 4 -dpl 2 -dpa n0:1", "--data-parallel-address takes a host"),
        (f"{VLLM_WORKER} --api-server-count 1", "vLLM refuses --api-server-count 1 with"),
        ("m --config", "--config needs a value"),
        ("m --config a.yaml --config b.yaml", "only once"),
        ("m --config a.json", "must end in .yaml or .yml"),
        ("m --config absent.yaml", "'absent.yaml': cannot read the file"),
        ("vllm", "has only `vllm serve`"),
        ("vllm chat", "has only `vllm serve`"),
        ("sglang serve m --headless", "--headless is vLLM's and `sglang serve` is SGLang's"),
        ("-m http.server", "-m takes sglang.launch_server"),
        ("--max-model-len 0", "a number of tokens"),
        ("--sim-crash-afer 1", "--sim-crash-after"),
        ("--sim-crash-after nan", "number of seconds"),
        ("m -n 2 --sim-crash-after soon@1", "number of seconds"),
        ("--sim-never-join perhaps", "give true or false"),
        ("--sim-crash-after 1@x", "after @ come ranks"),
        ("--sim-crash-after 1@1", "the last rank is 0"),
        ("--sim-once /dev/null/fired", "needs a directory"),
    ],
)
def test_launch_mistakes_are_refused(parse, line, message):
    with pytest.raises(CommandError) as caught:
        parse(line)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("line", "code"), [("m -tp 3 -n 2", 1), ("m -r -1", 1), ("m -tp three", 2)]
)
def test_only_what_the_real_parser_refuses_exits_with_2(parse, line, code):
    with pytest.raises(CommandError) as caught:
        parse(line)
    assert caught.value.exit_code == code


@pytest.mark.parametrize(
    ("flags", "rendezvous", "further_ranks"),
    [
        ("", Rendezvous("", 0, 1), ()),
        ("-dpl 4 -dpa n0", Rendezvous("", 0, 1), ()),
        ("-dpl 2 -dpb ray", Rendezvous("", 0, 1), ()),
        ("-dpl 2", Rendezvous("127.0.0.1:29550", 0, 5), (1, 4)),
        ("-dpl 2 -dpr 2 -dpa n0 -dpp 7 --headless", Rendezvous("n0:7", 2, 5), (3,)),
        ("--data-parallel-size-local=0 --master-addr n0", Rendezvous("n0:29550", 0, 5), ()),
        ("--data-parallel-address n0 --headless", Rendezvous("n0:29550", 1, 5), (2, 3, 4)),
        ("-dpl 2 -n 2 -r 1 --headless", Rendezvous("127.0.0.1:29501", 1, 2), ()),
    ],
)
def test_each_data_parallel_engine_is_a_rank(parse, flags, rendezvous, further_ranks):
    settings = parse(f"serve m -dp 4 --max-num-seqs 3 {flags}")
    assert (settings.placement.rendezvous, settings.placement.ranks[1:]) == (
        rendezvous,
        further_ranks,
    )
    assert settings.batch_size == 12


@pytest.mark.parametrize(
    ("flags", "code"),
    [("", 0), ("-dp 2", 1), ("-dp 2 --api-server-count 1", 0), ("-asc 2", 1)],
)
def test_only_a_leader_with_several_api_servers_exits_with_1_after_a_loss(parse, flags, code):
    assert parse(f"serve m {flags}").behaviour.exit_after_loss == code


@pytest.mark.parametrize("flags", ["--api-server-count 1 --headless", ""])
def test_a_worker_may_say_last_that_it_has_no_api_server(parse, flags):
    assert parse(f"serve m -n 2 -r 1 {flags} --api-server-count 0").placement.ranks == (1,)


def test_sglangs_variables_set_its_health_check(parse):
    behaviour = parse("--model-path m").behaviour
    assert (behaviour.health_timeout, behaviour.health_generates) == (20, True)
    environ = {"SGLANG_HEALTH_CHECK_TIMEOUT": "3", "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
    behaviour = parse("--model-path m", **environ).behaviour
    assert (behaviour.health_timeout, behaviour.health_generates) == (3, False)
    with pytest.raises(CommandError, match="number of seconds"):
        parse("--model-path m", SGLANG_HEALTH_CHECK_TIMEOUT="soon")


def test_a_misspelt_variable_is_refused(parse):
    with pytest.raises(CommandError, match="TRIO_REPLICA_SIM_CRASH means nothing"):
        parse("m", TRIO_REPLICA_SIM_CRASH="1")


def test_the_settings_do_not_show_credentials(parse, tmp_path):
    (tmp_path / "file").write_text("swordfish")
    settings = parse(f"m --api-key sesame --secret-file {tmp_path / 'file'}")
    assert (settings.security.secret, settings.options.api_key) == (b"swordfish", ("sesame",))
    assert "swordfish" not in repr(settings)
    assert "sesame" not in repr(settings)


def test_an_empty_host_or_key_is_a_value_but_an_empty_secret_file_is_unset(parse):
    assert parse("--model-path m --host ''").options.host is None
    settings = parse("m --api-key '' --secret-file ''", VLLM_API_KEY="key")
    assert (settings.options.api_key, settings.security.secret) == ((), None)


def test_the_directory_for_faults_is_taken_whole(parse, tmp_path):
    path = tmp_path / "a b@0"
    assert parse("m", TRIO_REPLICA_SIM_ONCE=str(path)).faults.sim_once == str(path)
    assert path.is_dir()


def test_a_bad_variable_is_named(parse):
    with pytest.raises(CommandError, match="TRIO_REPLICA_SIM_LOAD_TIME: give a number"):
        parse("m", TRIO_REPLICA_SIM_LOAD_TIME="1 soon")


def test_the_help_lists_every_kind_of_flag():
    result = invoke("engine", "serve", "m", "--dtype", "auto", "--help")
    assert result.exit_code == 0
    for name in "--model-path", "-dpl", "--sim-once", "--tls-ca", "--log-format":
        assert name in result.stdout
