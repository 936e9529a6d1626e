"""`--config FILE.yaml`, which both engines turn into flags that precede the command line's."""

import json
from pathlib import Path


def take_config(args: list[str]) -> tuple[list[str], list[str]]:
    """Return the file's settings as arguments, and the other arguments. Raises `ValueError`."""
    if "--config" not in args:
        return [], args
    if args.count("--config") > 1:
        raise ValueError("--config may be given only once")
    at = args.index("--config")
    if at == len(args) - 1:
        raise ValueError("--config needs a value")
    path = Path(args[at + 1])
    try:
        return _as_arguments(_load(path)), args[:at] + args[at + 2 :]
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"--config {str(path)!a}: {error}") from None


def _load(path: Path) -> object:
    import yaml

    if path.suffix.lower() not in (".yaml", ".yml"):
        raise ValueError("the file's name must end in .yaml or .yml")
    try:
        # Given a file, PyYAML finds the encoding, and quotes no line, which might hold a key.
        with path.open("rb") as file:
            return yaml.safe_load(file)
    except OSError as error:
        raise ValueError(f"cannot read the file ({error.strerror})") from None
    except yaml.YAMLError as error:
        problem = " ".join(str(error).split())
        raise ValueError(f"expected YAML in UTF-8: {problem}") from None


def _as_arguments(settings: object) -> list[str]:
    if not isinstance(settings, dict):
        raise ValueError("expected a line for each flag, such as `port: 8000`")
    args = []
    for key, value in settings.items():
        if not (isinstance(key, str) and key.isascii() and _is_a_flags_name(key)):
            raise ValueError(f"{key!a} is no flag's name; write `port: 8000` for --port 8000")
        if value is True:
            args.append(f"--{key}")
        elif isinstance(value, list):
            args += [f"--{key}={item}" for item in value]
        elif isinstance(value, dict):
            args.append(f"--{key}={json.dumps(value, default=str)}")
        elif value is not False:
            args.append(f"--{key}={value}")
    return args


def _is_a_flags_name(key: str) -> bool:
    return key.replace("-", "_").replace(".", "_").isidentifier() and key[0].isalpha()
