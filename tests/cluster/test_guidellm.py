"""guidellm, a real load generator, against the simulated engine."""

import json
import signal
import sys

import pytest

from tests.commands.engine.conftest import cluster  # noqa: F401
from tests.commands.engine.processes import MODEL, TRIO_REPLICA, Process, fetch, wait_until

pytestmark = pytest.mark.cluster

REQUESTS, STREAMS, TOKENS = 40, 16, 24


def write_tokenizer(folder):
    """One of our own, since guidellm would otherwise download the model's."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"word": 0}, unk_token="word"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


class Benchmark:
    def __init__(self, cluster):  # noqa: F811
        folder = cluster.directory
        write_tokenizer(folder)
        self._report = folder / "report.json"
        options = {
            "backend": f"kind=openai_http,target=http://127.0.0.1:{cluster.port}",
            "profile": f"kind=concurrent,streams={STREAMS}",
            "constraint": f"kind=max_requests,count={REQUESTS}",
            "data": f"kind=synthetic_text,prompt_tokens=32,output_tokens={TOKENS}",
            "tokenizer": f"kind=huggingface_auto,model={folder}",
            "output": f"kind=json,path={self._report}",
        }
        command = [sys.executable, "-m", "guidellm", "run", "--disable-progress"]
        command += [f"--{name}={value}" for name, value in options.items()]
        environ = {
            "HOME": str(folder),
            "HF_HUB_OFFLINE": "1",
            "GUIDELLM__MAX_WORKER_PROCESSES": "1",  # Each takes seconds to import torch.
        }
        self._process = Process(command, folder / "guidellm.log", environ)
        cluster.callback(self._process.kill)

    def requests(self):
        assert self._process.wait() == 0, self._process.log
        (benchmark,) = json.loads(self._report.read_text())["benchmarks"]
        return benchmark["requests"]


def test_guidellm_completes_every_request(cluster):  # noqa: F811
    cluster.replica(2)
    requests = Benchmark(cluster).requests()
    assert [each["output_tokens"] for each in requests["successful"]] == [TOKENS] * REQUESTS
    assert requests["errored"] == requests["incomplete"] == []
    assert cluster.metric("vllm:generation_tokens_total") == TOKENS * REQUESTS


@pytest.mark.parametrize(("shutdown_timeout", "lost"), [(60, 0), (0, STREAMS)])
def test_a_drain_loses_accepted_requests_only_without_a_shutdown_timeout(
    cluster,  # noqa: F811
    shutdown_timeout,
    lost,
):
    health_port = cluster.reserve_port()
    launchers = [
        cluster.start(
            *("run", "--addr", f"127.0.0.1:{cluster.rendezvous_port}", "--nnodes", 2),
            *("--rank", rank, "--serve", "--probe-interval", 0.1),
            *("--probe", f"http://127.0.0.1:{cluster.port}/health"),
            *(["--health-addr", f"127.0.0.1:{health_port}"] if rank == 0 else []),
            *("--", *TRIO_REPLICA, "engine", MODEL, "--host", "127.0.0.1", "--port", cluster.port),
            *("--max-num-seqs", 4, "--shutdown-timeout", shutdown_timeout),
        )
        for rank in range(2)
    ]
    wait_until(lambda: fetch(health_port, "/readyz")[0] == 200, cluster.logs)

    # This holds every slot, so that guidellm's first requests are all unfinished at the signal.
    with cluster.complete(n=4, max_tokens=32_000, stream=True):
        benchmark = Benchmark(cluster)
        cluster.wait_for_metric("vllm:num_requests_waiting", STREAMS)
        launchers[1].send_signal(signal.SIGTERM)
        launchers[0].wait_for_log("rank 0 is draining")

    requests = benchmark.requests()
    assert [each["output_tokens"] for each in requests["successful"]] == [TOKENS] * (STREAMS - lost)
    errors = [each["info"]["error"] for each in requests["errored"]]
    assert sum("outlasted --shutdown-timeout" in error for error in errors) == lost
    assert len(errors) == REQUESTS - STREAMS + lost  # The later ones were never accepted.
    assert [launcher.wait() for launcher in launchers] == [0, 0], cluster.logs()
