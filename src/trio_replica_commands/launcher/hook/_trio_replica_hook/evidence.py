"""Tells `trio-replica run` what went wrong in this process. `--no-stacks` turns it off.

The launcher's `blame/hooked.py` is the other side. All the processes of one RANK share a folder:

    PID.ask       a FIFO, which we hold open. A byte there asks for the next three files
    PID.stacks    where each thread is, in `faulthandler`'s format
    PID.record    PyTorch's record of this process's collectives
    PID.done      it says that those two are complete
    PID.final     that record, as it was when the process exited
    PID.left      its stacks, if a watchdog's thread has made it exit
    PID.error     the last exception that the process reported or died of, as a Python literal
    PID.mute      in place of `PID.ask`, if there is no thread to answer
    dumps         what `faulthandler` writes, after a crash or the launcher's signal

A thread answers the questions. A signal would not do, since it ends a wait such as
`signal.pause()`, and its handler cannot run while the main thread is in a collective. The signal is
kept for a process whose GIL is held, once the attempt has failed anyway.

The kernel closes the FIFO if the process exits or execs, so the launcher always knows who is there.

Nothing here may raise into the script, keep one of its exceptions alive, or import a module whose
name the script may use for a file of its own.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` takes milliseconds to import.
import atexit
import faulthandler
import os
import sys
from _thread import allocate_lock, get_ident, get_native_id, start_new_thread
from select import POLLIN, poll
from time import sleep, time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

_HIGHEST_DESCRIPTOR = 4095
_POLL_MILLISECONDS = 1000
_SAVE_SECONDS = 0.1  # A script may report thousands of errors a second.
_MAIN_FIRST_SECONDS = 60  # For so long, no other thread's error replaces the main thread's.
_PAUSE_SECONDS = 1
_MOST_THREADS = 100
_MOST_FRAMES = 100
_MOST_IN_A_CHAIN = 8
_LONGEST_MESSAGE = 4000
_QUESTION, _WAKE_UP = b"?", b"!"


def start(folder: str) -> None:
    errors = _Errors(folder)
    answerer = _Answerer(folder, errors)
    _let_faulthandler_write_to(os.path.join(folder, "dumps"))
    answerer.begin(with_a_thread=True)

    def on_exit() -> None:
        answerer.retire()  # Python ends a thread that outlives it in a way that can crash.
        errors.save_at_exit()
        answerer.save_record("final")
        answerer.end()

    def on_hard_exit(status: object = 0) -> None:
        if status:
            errors.note(sys.exc_info()[1], errors.main_thread, is_exiting=True)  # in any thread
        if status and get_ident() != errors.main_thread:
            _write(folder, "left", _describe_threads(errors.main_thread))
        errors.save_at_exit()
        answerer.end()  # The record is left out, since this exit must not wait for a GPU.

    def after_fork() -> None:
        errors.reset()
        # Other code forks in order to have a single thread, as `unshare` demands.
        caller = sys._getframe().f_back
        answerer.begin_in_a_fork(with_a_thread=_is_multiprocessings(caller))

    # However a script shows an error, it writes, logs or exits while it handles the exception.
    for stream in sys.stdout, sys.stderr:
        if stream is not None:
            _call_first(stream, "write", errors.note_output)
    _call_first(sys, "exit", errors.note_exit)
    _call_first(os, "_exit", on_hard_exit)
    atexit.register(_quietly(on_exit))
    _call_at_each_log_record(errors.note_output)
    for name in "unshare", "setns":  # Some namespaces are only for a process with one thread.
        if hasattr(os, name):
            _call_first(os, name, lambda *args, **kwargs: answerer.retire())
    os.register_at_fork(
        before=_quietly(answerer.pause),
        after_in_parent=_quietly(answerer.resume),
        after_in_child=_quietly(after_fork),
    )


def _call_at_each_log_record(callback: Callable[..., object]) -> None:
    """`logging` is slow to import, so we wait for the script to do that.

    Its import ends by registering an exit handler, and each record asks for its level's name.
    """

    def on_register(function: object, /, *args: object, **kwargs: object) -> None:
        logging = sys.modules.get("logging")
        if logging and function is logging.shutdown:
            _call_first(logging, "getLevelName", callback)

    if hasattr(sys.modules.get("logging"), "getLevelName"):
        _call_first(sys.modules["logging"], "getLevelName", callback)
    else:
        _call_first(atexit, "register", on_register)


# Errors


class _Errors:
    """Keeps a description of the latest one. The launcher decides whether it was fatal."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.reset()

    def reset(self) -> None:
        self.main_thread = get_ident()
        self._facts: dict[str, Any] = {"started_at": time(), "chain": []}
        self._facts.update(uncaught=False, exited_with_it=False)
        self._is_busy = False  # An exception's `__str__` may print.
        self._is_unsaved = False
        self._saved_at = 0.0
        self._main_thread_failed_at = 0.0
        self._caught: object = None  # It identifies an exception, without keeping it alive.

    def note_output(self, text: object = "") -> None:
        # This runs at every write, so the usual case must be quick.
        if sys.exc_info()[1] is not None or "last_value" in sys.__dict__:
            self.note(sys.exc_info()[1], get_ident())

    def note_exit(self, status: object = None) -> None:
        if get_ident() != self.main_thread or not status:
            return
        error = sys.exc_info()[1]
        if error is None and isinstance(status, str):
            error = SystemExit(status)
        if error is not None:
            self.note(error, self.main_thread, is_exiting=True)

    def note(self, handled: BaseException | None, thread: int, is_exiting: bool = False) -> None:
        """`thread` is handling that exception, if any. One that ended the main thread wins."""
        if self._is_busy or self._facts["uncaught"]:
            return
        uncaught = self._uncaught_exception()
        if uncaught is None and self._facts["exited_with_it"] and not is_exiting:
            return  # The script is cleaning up, and its errors now are consequences.
        error = handled if uncaught is None else uncaught
        is_mains = uncaught is not None or thread == self.main_thread
        if not is_mains and time() < self._main_thread_failed_at + _MAIN_FIRST_SECONDS:
            return
        self._is_busy = True
        try:
            chain = _describe_chain(error)
        finally:
            self._is_busy = False
        if error is None or not chain:
            return
        if is_mains:
            self._main_thread_failed_at = time()
        self._facts.update(
            chain=chain,
            raised_at=time(),
            uncaught=uncaught is not None,
            exited_with_it=is_exiting,
            reached_the_top=is_mains and _has_reached_the_top(error),
        )
        self._is_unsaved = True
        if uncaught is not None or is_exiting or time() > self._saved_at + _SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        if self._is_unsaved:
            self._is_unsaved, self._saved_at = False, time()
            _write(self._folder, "error", ascii(self._facts.copy()).encode())

    def save_at_exit(self) -> None:
        self.note(None, self.main_thread)
        self._facts["exited_at"] = time()
        self._is_unsaved = bool(self._facts["chain"])
        self.save()

    def _uncaught_exception(self) -> BaseException | None:
        """Python keeps it in `sys.last_value`, whoever has `sys.excepthook`."""
        error: BaseException | None = getattr(sys, "last_value", None)
        is_embedded = getattr(sys, "argv", [""]) == [""]
        if error is None or is_embedded or sys.flags.inspect or hasattr(sys, "ps1"):
            return None  # Those go on after an exception.
        # pytest and debuggers set that variable too, for an exception that they have caught.
        first = error.__traceback__
        if not (_is_the_scripts_top(first.tb_frame) if first else isinstance(error, SyntaxError)):
            return None
        identity = id(error), first and first.tb_lasti  # A later exception may get the same id.
        if _is_in_the_script(sys._current_frames().get(self.main_thread)):
            self._caught = identity
        return None if identity == self._caught else error


def _exception_in_hand(thread: int) -> BaseException | None:
    """A thread that is stuck in a `finally` has not shown its error yet. Python 3.10 can tell."""
    in_hand: dict[int, Any] = getattr(sys, "_current_exceptions", dict)()
    found = in_hand.get(thread)  # Before Python 3.12, it is a tuple such as `sys.exc_info` gives.
    return found[1] if isinstance(found, tuple) else found


def _is_the_scripts_top(frame: FrameType) -> bool:
    return frame.f_back is None and frame.f_code.co_name in ("<module>", "_run_module_as_main")


def _is_in_the_script(frame: FrameType | None) -> bool:
    """Once the script has ended, the main thread runs only `sys.excepthook` and exit handlers."""
    while frame is not None and not _is_the_scripts_top(frame):
        frame = frame.f_back
    return frame is not None


def _has_reached_the_top(error: BaseException) -> bool:
    """Whether it was caught by the script's `main`, or by the function that a worker runs."""
    caller = error.__traceback__.tb_frame.f_back if error.__traceback__ else None
    return caller is None or caller.f_code.co_name == "<module>" or _is_multiprocessings(caller)


def _is_multiprocessings(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return frame is not None and "/multiprocessing/" in frame.f_code.co_filename


def _describe_chain(error: BaseException | None) -> list[dict[str, object]]:
    """The earliest comes first, as Python prints them. A group stands for its first member."""
    chain: list[dict[str, object]] = []
    for _ in range(_MOST_IN_A_CHAIN):
        if error is None:
            break
        if any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__):
            error = error.exceptions[0]  # type: ignore[attr-defined]
            continue
        is_a_plain_exit = isinstance(error, SystemExit) and not isinstance(error.code, str)
        if not is_a_plain_exit and not isinstance(error, GeneratorExit):
            chain.insert(0, _describe(error))
        error = error.__context__ if error.__cause__ is None else error.__cause__
    return chain


def _describe(error: BaseException) -> dict[str, object]:
    name, module = type(error).__qualname__, type(error).__module__
    if module not in ("builtins", "__main__"):
        name = f"{module}.{name}"
    try:
        message = str(error.msg if isinstance(error, SyntaxError) else error)
    except Exception as failure:
        if _is_a_signal_handlers(failure):
            raise
        message = ""
    if len(message) > _LONGEST_MESSAGE:  # It may end with another process's traceback.
        message = f"{message[: _LONGEST_MESSAGE // 2]}\n{message[-_LONGEST_MESSAGE // 2 :]}"
    frames = []
    step = error.__traceback__
    while step is not None:
        code = step.tb_frame.f_code
        frames.append((code.co_filename, step.tb_lineno or 0, code.co_name))
        step = step.tb_next
    return {
        "text": f"{name}: {message}" if message else name,
        "frames": frames[::-1][:_MOST_FRAMES],
        "explains": error.__suppress_context__,  # `raise ... from` sets that.
    }


# Questions


class _Answerer:
    def __init__(self, folder: str, errors: _Errors) -> None:
        self._folder = folder
        self._errors = errors
        self._descriptor = -1
        self._identity: tuple[int, int] | None = None
        self._path = ""
        self._wants_a_thread = False
        self._running: Any = None  # A lock that the present thread holds until it ends.
        self._paused_by: set[int] = set()  # Several threads may fork at once.
        self._native_id = 0
        self._has_its_parents_record = False

    def begin(self, *, with_a_thread: bool) -> None:
        self._path = os.path.join(
            self._folder, f"{os.getpid()}.{'ask' if with_a_thread else 'mute'}"
        )
        if not os.path.exists(self._path):  # It is there if this process has called `exec`.
            os.mkfifo(self._path, 0o600)
        self._descriptor = _open_high(self._path, os.O_RDWR | os.O_NONBLOCK)
        self._identity = _identify(self._descriptor)
        self._wants_a_thread = with_a_thread
        self.resume()

    def begin_in_a_fork(self, *, with_a_thread: bool) -> None:
        self._running, self._wants_a_thread = None, False
        self._paused_by.clear()
        self._has_its_parents_record = _torchs_world() is not None
        if self._has_its_fifo():
            os.close(self._descriptor)
        self.begin(with_a_thread=with_a_thread)

    def retire(self) -> None:
        self._wants_a_thread = False
        self.pause()

    def end(self) -> None:
        os.unlink(self._path)

    def _has_its_fifo(self) -> bool:
        """A script may close every descriptor."""
        return self._identity is not None and _identify(self._descriptor) == self._identity

    def resume(self) -> None:
        self._paused_by.discard(get_ident())
        if self._paused_by or self._running is not None or not self._wants_a_thread:
            return
        running = allocate_lock()
        running.acquire()
        # A thread inherits the mask, so ours never takes a signal that was meant for the script.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
        try:
            _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
            self._running = running
            start_new_thread(self._run, (running,))
        except RuntimeError:  # Python is exiting, or may have no more threads.
            self._running = None
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def pause(self) -> None:
        """Python warns of a fork by a process that has threads, so ours ends before each."""
        self._paused_by.add(get_ident())
        running, self._running = self._running, None
        if running is None:
            return
        _quietly(self._wake_the_thread)()
        deadline = time() + _PAUSE_SECONDS
        running.acquire(timeout=_PAUSE_SECONDS)
        while os.path.exists(f"/proc/self/task/{self._native_id}") and time() < deadline:
            sleep(0)

    def _wake_the_thread(self) -> None:
        if self._has_its_fifo():
            os.write(self._descriptor, _WAKE_UP)
            return
        # A daemon closes every descriptor and then forks, while our thread is still in `poll`.
        descriptor = os.open(self._path, os.O_RDWR | os.O_NONBLOCK)
        os.write(descriptor, _WAKE_UP)
        os.close(descriptor)

    def _run(self, running: Any) -> None:
        self._native_id = get_native_id()
        try:
            fifo = poll()
            fifo.register(self._descriptor, POLLIN)
            while self._running is running and self._has_its_fifo():
                is_readable = fifo.poll(_POLL_MILLISECONDS)
                _quietly(self._take_a_turn)(is_readable and self._has_its_fifo())
        finally:
            running.release()

    def _take_a_turn(self, is_readable: bool) -> None:
        # Nothing tells us that the main thread has ended, and its exit handlers may block.
        errors = self._errors
        errors.note(None, errors.main_thread)
        errors.save()
        if is_readable and _QUESTION in os.read(self._descriptor, 4096):
            errors.note(_exception_in_hand(errors.main_thread), errors.main_thread)
            errors.save()
            _write(self._folder, "stacks", _describe_threads(errors.main_thread))
            self.save_record("record")
            _write(self._folder, "done", b"")

    def save_record(self, suffix: str) -> None:
        """A line with our rank and our groups, and then a line of JSON for each recorder.

        These names are PyTorch's private ones. If they change, there is only less evidence.
        """
        recorders = sys.modules.get("torch._C._distributed_c10d")
        if recorders is None or self._has_its_parents_record:
            return
        try:
            world = _torchs_world()
            heading = [world.default_pg.rank(), *world.pg_names.values()] if world else []
            lines = [" ".join(map(str, heading)).encode()]
            for name in "_dump_fr_trace_json", "_dump_nccl_trace_json":
                if hasattr(recorders, name):
                    lines.append(getattr(recorders, name)())
            _write(self._folder, suffix, b"\n".join(lines))
        except Exception:
            pass


def _torchs_world() -> Any:
    """`None` unless this process is in a process group."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    return None if getattr(world, "default_pg", None) is None else world


def _describe_threads(main_thread: int) -> bytes:
    """The main thread comes last. While we have the GIL, no frame can change under us."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return b""
    threads: dict[int, FrameType | None] = dict(sys._current_frames())
    del threads[get_ident()]
    main = threads.pop(main_thread, None)
    lines = []
    for thread, frame in [*list(threads.items())[-_MOST_THREADS:], (main_thread, main)]:
        lines.append(f"Thread 0x{thread:016x} (most recent call first):")
        for _ in range(_MOST_FRAMES):
            if frame is None:
                break
            code = frame.f_code
            line = frame.f_lineno or 0
            lines.append(f'  File "{code.co_filename}", line {line} in {code.co_name}')
            frame = frame.f_back
        lines.append("")
    return "\n".join(lines).encode("ascii", "backslashreplace")


# Crashes, and the launcher's signal


def _let_faulthandler_write_to(path: str) -> None:
    descriptor = _open_high(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    if not faulthandler.is_enabled():
        faulthandler.enable(descriptor, all_threads=True)
        # A script may enable it only if nobody has, and must still get its own report.
        is_enabled = faulthandler.is_enabled
        calls: set[str] = set()
        faulthandler.is_enabled = lambda: bool(calls) and is_enabled()
        _call_first(faulthandler, "enable", lambda *args, **kwargs: calls.add("enable"))
    if sys.platform == "linux" and _signal.getsignal(_signal.SIGRTMAX - 6) == _signal.SIG_DFL:
        faulthandler.register(_signal.SIGRTMAX - 6, descriptor, all_threads=True)


# Plumbing


def _open_high(path: str, flags: int) -> int:
    """The kernel hands out the lowest free number. So a script that closes this descriptor does
    not get the same number for a file of its own, into which we would then write.
    """
    descriptor = min(os.sysconf("SC_OPEN_MAX") - 1, _HIGHEST_DESCRIPTOR)
    while _identify(descriptor):
        descriptor -= 1
    opened = os.open(path, flags | os.O_NOFOLLOW, 0o600)
    try:
        return os.dup2(opened, descriptor, inheritable=False)
    finally:
        os.close(opened)


def _identify(descriptor: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _write(folder: str, suffix: str, data: bytes) -> None:
    """The launcher never sees half of it."""
    path = os.path.join(folder, f"{os.getpid()}.{suffix}")
    temporary = f"{path}.{get_ident()}"
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        is_whole = os.write(descriptor, data) == len(data)
    finally:
        os.close(descriptor)
    if is_whole:
        os.replace(temporary, path)


def _quietly(function: Callable[..., object]) -> Callable[..., None]:
    def call(*args: object, **kwargs: object) -> None:
        try:  # noqa: SIM105 (`contextlib` takes milliseconds to import)
            function(*args, **kwargs)
        except Exception:
            pass

    return call


def _call_first(owner: Any, name: str, callback: Callable[..., object]) -> None:
    """Give `callback` the arguments of each call of a function, before the call."""
    wrapper = _Wrapper(getattr(owner, name), callback)
    wrapper.__module__ = getattr(owner, "__name__", "io")  # `pickle` looks for it there.
    setattr(owner, name, wrapper)


class _Wrapper:
    """A plain function would turn into a method in `class Console: write = sys.stdout.write`."""

    def __init__(self, function: Callable[..., object], callback: Callable[..., object]) -> None:
        self.__wrapped__, self._callback = function, callback
        self.__name__ = self.__qualname__ = getattr(function, "__name__", "")
        self.__doc__ = function.__doc__

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        try:
            try:
                self._callback(*args, **kwargs)
            except RecursionError:
                pass
            except Exception as failure:
                if _is_a_signal_handlers(failure):
                    raise
            return self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            # From Python 3.11 on, this keeps our frame out of the script's traceback.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def _is_a_signal_handlers(error: Exception) -> bool:
    """A handler runs amid any code, ours too. What it raises, as for a timeout, is the script's."""
    handlers = map(_signal.getsignal, _signal.valid_signals())
    functions = [getattr(handler, "func", handler) for handler in handlers]  # for a `partial`
    codes = [getattr(function, "__code__", None) for function in functions]
    step = error.__traceback__
    while step is not None and step.tb_frame.f_code not in codes:
        step = step.tb_next
    return step is not None
