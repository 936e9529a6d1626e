"""Reading the Kubernetes examples."""

import re

from tests.cluster.stand_ins import DEPLOY


def load(name):
    import yaml

    return {part["kind"]: part for part in yaml.safe_load_all((DEPLOY / name).read_text())}


def pod_of(manifest):
    if "Job" in manifest:
        return manifest["Job"]["spec"]["template"]["spec"]
    return manifest["LeaderWorkerSet"]["spec"]["leaderWorkerTemplate"]["workerTemplate"]["spec"]


def first_pod_of(manifest):
    """The name that the cluster's DNS gives to pod 0 of an Indexed Job."""
    return f"{manifest['Job']['metadata']['name']}-0.{pod_of(manifest)['subdomain']}"


def command_of(pod, injected):
    """Do as the kubelet does: fill in `env`, then expand $(NAME) in the command. Return both."""
    (container,) = pod["containers"]
    env = injected | {entry["name"]: f"some-{entry['name']}" for entry in container["env"]}
    words = container["command"] + container["args"]
    return [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], word) for word in words], env
