"""Reading the Kubernetes examples."""

import re

from tests.cluster.stand_ins import DEPLOY


def resources_in(name):
    import yaml

    return list(yaml.safe_load_all((DEPLOY / name).read_text()))


def load(name):
    """The last resource of each kind."""
    return {resource["kind"]: resource for resource in resources_in(name)}


def templates_in(resources):
    for resource in resources:
        if resource["kind"] == "LeaderWorkerSet":
            yield resource["spec"]["leaderWorkerTemplate"]["workerTemplate"]
        elif resource["kind"] in ("Job", "Deployment"):
            yield resource["spec"]["template"]


def pods_in(name):
    return [template["spec"] for template in templates_in(resources_in(name))]


def pod_of(manifest):
    (template,) = templates_in(manifest.values())
    return template["spec"]


def first_pod_of(manifest):
    """The name that the cluster's DNS gives to pod 0 of an Indexed Job."""
    return f"{manifest['Job']['metadata']['name']}-0.{pod_of(manifest)['subdomain']}"


def command_of(pod, injected):
    """Do as the kubelet does: fill in `env`, then expand $(NAME) in the command. Return both.

    The model's API has no key unless `injected` gives one, since an empty key is none.
    """
    (container,) = pod["containers"]
    names = [entry["name"] for entry in container["env"]]
    env = {name: "" if name.endswith("API_KEY") else f"some-{name}" for name in names} | injected
    words = container["command"] + container["args"]
    return [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], word) for word in words], env
