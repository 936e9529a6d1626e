"""What one stack means: whose code each frame is, and what the thread is waiting for."""

import re

from trio_replica import printable
from trio_replica_commands.plumbing import clip

from ..diagnosis.facts import Frame, Frames

# Another node's Python may be installed anywhere, so only the shape of a path can tell.
_INSTALLED = re.compile(r"(^|/)(site|dist)-packages/")
_STANDARD = re.compile(r"(^|/)lib(64)?/(python|pypy)\d[\d.]*t?(/|\.zip/)|^<frozen ")

_C10D = "torch/distributed/distributed_c10d.py"
_COLLECTIVE = re.compile(
    r"_?(all_reduce|all_gather|all_to_all|reduce|broadcast|gather|scatter|barrier"
    r"|monitored_barrier|send|recv|batch_isend_irecv|init_process_group|new_group|new_subgroups"
    r"|split_group)(_\w+)?"
)
# These call torch's C++ directly, and wait there for the other RANKs.
_OTHER_COLLECTIVES = {
    "torch/autograd/graph.py": {"_engine_run_backward"},
    "torch/autograd/__init__.py": {"backward"},
    "torch/distributed/utils.py": {"_verify_param_shape_across_processes", "_sync_module_states"},
    "torch/distributed/_functional_collectives.py": {"wait_tensor"},
    "torch/nn/parallel/distributed.py": {"_distributed_broadcast_coalesced"},
}

_WAITS_FOR_A_THREAD = re.compile(
    r"/(threading|concurrent/futures/_base)\.py:(join|result|_shutdown)$"
)
_WAITS_FOR_A_PROCESS = re.compile(
    r"/subprocess\.py:(wait|communicate)$|/multiprocessing/(process|spawn)\.py:join$"
)

_NAME_CHARACTERS = 60


def is_users(frame: Frame) -> bool:
    return not (_INSTALLED.search(frame.file) or _STANDARD.search(frame.file))


def _is_standard(frame: Frame) -> bool:
    return bool(_STANDARD.search(frame.file)) and not _INSTALLED.search(frame.file)


def _is_collective(frame: Frame) -> bool:
    if frame.file.endswith(_C10D):
        return bool(_COLLECTIVE.fullmatch(frame.function))
    return any(
        frame.function in functions and frame.file.endswith(file)
        for file, functions in _OTHER_COLLECTIVES.items()
    )


def _split(frames: Frames) -> tuple[Frames, Frame | None]:
    """The user's innermost frame, and before it the libraries' frames that it led to."""
    for index, frame in enumerate(frames):
        if is_users(frame) and not _is_collective(frame):
            return frames[:index], frame
    return frames, None


def is_in_a_collective(frames: Frames) -> bool:
    """Whether it seems to wait for other RANKs. Under DDP and FSDP, `backward` does."""
    return any(map(_is_collective, _split(frames)[0]))


def waits_for_a_process(frames: Frames) -> bool:
    return _is_calling(frames, _WAITS_FOR_A_PROCESS)


def choose_thread(threads: list[Frames]) -> Frames:
    """The one that says where the process is: the main one, unless it has handed its work on."""
    main, *others = threads
    if _is_calling(main, _WAITS_FOR_A_THREAD):
        working = [frames for frames in others if any(map(is_users, frames))]
        return next(filter(is_in_a_collective, working), working[0] if working else main)
    return main


def _is_calling(frames: Frames, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(f"{each.file}:{each.function}") for each in _split(frames)[0])


def describe_place(frames: Frames) -> str:
    """As in "all_reduce, from train.py:88" in a library, or "fetch, data.py:12" outside one."""
    if not frames:
        return "no Python code is running"
    called, caller = _split(frames)
    if caller is None:
        caller = next((frame for frame in frames if not _is_standard(frame)), frames[0])
        called = frames[: frames.index(caller)]
    line = f"{_show(caller.file.rpartition('/')[2])}:{caller.line}"
    if called:
        return f"{_show(_name_call(called))}, from {line}"
    return f"{_show(caller.function)}, {line}"


def _name_call(called: Frames) -> str:
    if collectives := [frame for frame in called if _is_collective(frame)]:
        return collectives[-1].function
    return called[-1].function


def _show(name: str) -> str:
    return clip(printable(name[: _NAME_CHARACTERS + 1]), _NAME_CHARACTERS)
