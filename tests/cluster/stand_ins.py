"""A PATH on which `trio-replica` is this checkout's, and the engines are stand-ins."""

import os
import shlex
import sys
from pathlib import Path

DEPLOY = Path(__file__).parents[2] / "docs" / "examples" / "deploy"
CLIENT = Path(__file__).with_name("long_request.py")


def path_with_stand_ins(folder):
    ours = f"{shlex.quote(sys.executable)} -m trio_replica"
    programs = {"trio-replica": ours, "vllm": f"{ours} engine", "python3": f"{ours} engine"}
    programs["python"] = shlex.quote(sys.executable)
    llama_cpp = shlex.join([sys.executable, str(Path(__file__).with_name("llama_cpp.py"))])
    programs |= {name: f"{llama_cpp} {name}" for name in ("rpc-server", "llama-server")}
    for name, command in programs.items():
        (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"
