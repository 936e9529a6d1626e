"""Where a child is in its code: reading its stacks, and saying in a few words what they show.

A child's place is the innermost line of the user's own code, and the function that this line
called, as in "wait, from fetch, data.py:12". Code outside `site-packages` and the standard library
counts as the user's.

Of several processes, we show one that is in a process group, such as an engine's worker. Without
any, one that only waits for a subprocess gives way to it, and an idle one shows a busy subprocess
beside itself.
"""

import re
from collections.abc import Sequence

import msgspec

from trio_replica import printable
from trio_replica.launching import to_ranges

from ...plumbing import clip
from .facts import ChildFacts, Frame, Frames
from .failure import LONGEST_PLACE, Group

# Reading the text that `faulthandler` and our hook write

_HEADING = re.compile(r"(Thread 0x|Current thread 0x|Stack \(most recent call first\))")
_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")
_OUR_HOOK = "/_trio_replica_hook/evidence.py"
CRASH = "Fatal Python error: "


def parse_threads(dump: str) -> list[Frames]:
    """The frames of each thread but the hook's own, oldest thread first."""
    threads: list[list[Frame]] = []
    for line in dump.splitlines():
        if _HEADING.match(line):
            threads.append([])
        elif threads and (match := _FRAME.fullmatch(line)):
            file, number, function = match.groups()
            number = int(number) if number.isdigit() else 0
            threads[-1].append(Frame(_unescape(file), number, _unescape(function)))
            if file.endswith(_OUR_HOOK):
                threads[-1].clear()  # All that it has called is ours too.
    return [tuple(frames) for frames in reversed(threads) if frames]


def parse_crash(text: str) -> tuple[Frames, str]:
    """The frames of the last crash that `text` tells of, and the whole of that report."""
    _, found, report = text.rpartition(CRASH)
    if not found:
        return (), ""
    _, current, rest = report.partition("Current thread 0x")
    # A thread that is not Python's, such as NCCL's watchdog, has no frames. The main one has.
    threads = parse_threads(current + rest)[-1:] or parse_threads(report)[:1]
    return threads[0] if threads else (), found + report


def _unescape(text: str) -> str:
    """`faulthandler` writes only ASCII."""
    return _ESCAPE.sub(lambda match: printable(chr(int(match[0][2:], 16))), text)


# What one stack means

# Another node's Python may be installed anywhere, so only the shape of a path can tell.
_INSTALLED = re.compile(r"(^|/)(site|dist)-packages/")
_STANDARD = re.compile(r"(^|/)lib(64)?/(python|pypy)\d[\d.]*t?(/|\.zip/)|^<frozen ")

# These match "FILE:FUNCTION". `backward` is not among the collectives, since it also runs the
# user's own code. If it waits for other RANKs, PyTorch's record shows that.
_COLLECTIVE = re.compile(
    r"torch/distributed/distributed_c10d\.py:_?(all_reduce|all_gather|all_to_all|reduce|broadcast"
    r"|gather|scatter|barrier|monitored_barrier|send|recv|batch_isend_irecv|init_process_group"
    r"|new_group|new_subgroups|split_group)(_\w+)?$"
    r"|torch/distributed/utils\.py:(_verify_param_shape_across_processes|_sync_module_states)$"
    r"|torch/distributed/_functional_collectives\.py:wait_tensor$"
    r"|torch/nn/parallel/distributed\.py:_distributed_broadcast_coalesced$"
    r"|jax/experimental/multihost_utils\.py:|jax/_src/distributed\.py:initialize$"
)
_WAITS_FOR_A_THREAD = re.compile(
    r"/(threading|concurrent/futures/_base)\.py:(join|result|_shutdown)$"
)
_WAITS_FOR_AN_EXIT = re.compile(
    r"/subprocess\.py:(wait|communicate)$|/multiprocessing/(process|spawn)\.py:join$"
)
_WAITS_FOR_WORK = re.compile(
    r"/(selectors|queue|subprocess|multiprocessing/(connection|queues|pool|resource_tracker"
    r"|forkserver))\.py:|/concurrent/futures/_base\.py:|/(uvloop/__init__|zmq/sugar/\w+)\.py:"
    r"|/trio/_core/_io_\w+\.py:"
)

_NAME_CHARACTERS = 60


def _is_users(frame: Frame) -> bool:
    return not (_INSTALLED.search(frame.file) or _STANDARD.search(frame.file))


def _is_standard(frame: Frame) -> bool:
    return bool(_STANDARD.search(frame.file)) and not _INSTALLED.search(frame.file)


def _matches(frame: Frame, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.search(f"{frame.file}:{frame.function}"))


def _split(frames: Frames) -> tuple[Frames, Frame | None]:
    """The user's innermost frame, and before it the libraries' frames that it led to."""
    for index, frame in enumerate(frames):
        if _is_users(frame) and not _matches(frame, _COLLECTIVE):
            return frames[:index], frame
    return frames, None


def _own_part(frames: Frames) -> Frames:
    """A forked worker's stack goes on into its parent's, which says nothing about the worker."""
    for index, frame in enumerate(frames):
        if frame.function == "_bootstrap" and frame.file.endswith("/multiprocessing/process.py"):
            return frames[:index] or frames
    return frames


def _is_calling(frames: Frames, pattern: re.Pattern[str]) -> bool:
    return any(_matches(frame, pattern) for frame in _split(frames)[0])


def is_in_a_collective(frames: Frames) -> bool:
    return _is_calling(frames, _COLLECTIVE)


def choose_thread(threads: list[Frames]) -> Frames:
    """The one that says where the process is: the main one, unless it has handed its work on."""
    main, *others = threads
    if _is_calling(main, _WAITS_FOR_A_THREAD):
        working = [frames for frames in others if any(map(_is_users, frames))]
        return next(filter(is_in_a_collective, working), working[0] if working else main)
    return _own_part(main)


def describe_place(frames: Frames) -> str:
    """As in "get, from fetch, data.py:12" in a library, or "fetch, data.py:12" outside one."""
    called, caller = _split(frames)
    if caller is None:
        caller = next((frame for frame in frames if not _is_standard(frame)), frames[0])
        called = frames[: frames.index(caller)]
    line = f"{_show(caller.file.rpartition('/')[2])}:{caller.line}"
    if not called:
        return f"{_show(caller.function)}, {line}"
    collectives = [frame for frame in called if _matches(frame, _COLLECTIVE)]
    call = _show((collectives or called)[-1].function)
    if caller.function == "<module>":
        return f"{call}, from {line}"
    return f"{call}, from {_show(caller.function)}, {line}"


def _show(name: str) -> str:
    return clip(printable(name[: _NAME_CHARACTERS + 1]), _NAME_CHARACTERS)


# Where a child is, if it has several processes


NO_SAFE_LOOK = "no stack: there was no safe look, as when C code holds the GIL"


def describe_tree(processes: Sequence[Frames], workers: Sequence[Frames]) -> tuple[str, Frames]:
    """`processes` are the stacks of all, parents first. `workers` are those in a process group.

    A process that only waits for its own subprocesses says little, so we go down to one that works.
    One that gave no stack may be that one.
    """
    top, *helpers = [min(workers, key=is_idle)] if workers else processes
    while helpers and _is_calling(top, _WAITS_FOR_AN_EXIT):
        # `multiprocessing` has an idle helper of its own, which it starts first.
        top = next((each for each in helpers if not is_idle(each)), helpers[-1])
        helpers = helpers[helpers.index(top) + 1 :]
    if not top:
        return NO_SAFE_LOOK, ()
    if workers and top in processes:
        helpers = list(processes[processes.index(top) + 1 :])
    working = [each for each in helpers if each and not is_idle(each) and each not in workers]
    if not (working and is_idle(top)):
        return describe_place(top), top
    frames = max(working, key=lambda each: any(map(_is_users, each)))
    return f"{describe_place(top)}; in a subprocess, {describe_place(frames)}", frames


def is_idle(frames: Frames) -> bool:
    return _is_calling(frames, _WAITS_FOR_WORK)


# Fitting them in a message

_FILE_CHARACTERS = 160
_FRAMES_BYTES = 4000
_GROUPS_BYTES = 24_000
_MOST_GROUPS = 16


def shorten(frames: Frames, limit: int = _FRAMES_BYTES) -> Frames:
    """Fit `limit` bytes of JSON. The user's innermost line stays, however deep a library went."""
    users = next((index for index, frame in enumerate(frames) if _is_users(frame)), 0)
    kept: dict[int, Frame] = {}
    for index in sorted(range(len(frames)), key=lambda index: index != users):
        file, line, function = msgspec.structs.astuple(frames[index])
        if len(file) > _FILE_CHARACTERS:
            file = "..." + file[-_FILE_CHARACTERS:]
        frame = Frame(clip(file, len(file) * 6), line, clip(function, _NAME_CHARACTERS))
        limit -= len(msgspec.json.encode(frame)) + 1
        if limit < 1:
            break
        kept[index] = frame
    return tuple(kept[index] for index in sorted(kept))


def group_by_place(children: Sequence[ChildFacts], suspects: Sequence[int]) -> tuple[Group, ...]:
    """The largest group comes first. Where there are too many, the last one holds the rest."""
    by_rank = {child.rank: child for child in children}
    place_of = {rank: clip(by_rank[rank].place, LONGEST_PLACE) for rank in sorted(by_rank)}
    places: dict[str, list[int]] = {}
    for rank, place in place_of.items():
        places.setdefault(place, []).append(rank)
    places = dict(sorted(places.items(), key=lambda item: -len(item[1])))

    rest: list[list[int]] = []
    if len(places) > _MOST_GROUPS:
        # The commonest place and the suspects' places are the ones worth naming.
        by_worth = [next(iter(places)), *(place_of[rank] for rank in suspects), *places]
        rest = [places.pop(place) for place in list(dict.fromkeys(by_worth))[_MOST_GROUPS - 1 :]]
    groups = [Group(tuple(to_ranges(ranks)), place) for place, ranks in places.items()]
    if rest:
        ranges = to_ranges(rank for ranks in rest for rank in ranks)
        groups.append(Group(tuple(ranges), f"{len(rest)} other places"))

    # Only thousands of RANKs that alternate between places have too many ranges.
    while (room := _GROUPS_BYTES - len(msgspec.json.encode(groups))) < 0:
        index, group = max(enumerate(groups), key=lambda item: len(item[1].ranks))
        groups[index] = Group(group.ranks[: len(group.ranks) // 2], group.place)

    for index, group in enumerate(groups[: len(places)]):
        frames = by_rank[group.ranks[0][0]].frames
        frames = shorten(frames, min(room // len(places), _FRAMES_BYTES))
        groups[index] = Group(group.ranks, group.place, frames)
    return tuple(groups)
