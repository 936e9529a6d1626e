"""Where the HTTP server keeps requests' bodies until their handlers have read them.

A limit on each body does not bound their sum. Nor can we stop reading when the sum is large,
since a client may finish none of its uploads until all have been sent. So past one bound bodies go
to temporary files, and past another they are refused.
"""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_ALWAYS_IN_MEMORY = 16 * 1024


class BodyStore:
    def __init__(self, *, memory_bytes: int, total_bytes: int) -> None:
        self.memory_bytes = memory_bytes
        self.total_bytes = total_bytes
        self.held = 0

    @contextmanager
    def new_body(self) -> Iterator["Body"]:
        body = Body(self)
        try:
            yield body
        finally:
            body.discard()


class Body:
    def __init__(self, store: BodyStore) -> None:
        self.size = 0
        self._store = store
        self._file = tempfile.SpooledTemporaryFile()  # noqa: SIM115 (`discard` closes it)

    def append(self, data: bytes | bytearray) -> None:
        """Raises `OSError` if there is no room."""
        store = self._store
        self.size += len(data)
        store.held += len(data)
        if self.size > _ALWAYS_IN_MEMORY:
            if store.held > store.total_bytes:
                raise OSError(errno.ENOBUFS, f"bodies of {store.total_bytes} bytes are waiting")
            if store.held > store.memory_bytes:
                self._file.rollover()
        self._file.write(data)

    def read(self) -> bytes:
        self._file.seek(0)
        return self._file.read()

    def discard(self) -> None:
        self._store.held -= self.size
        self.size = 0
        with suppress(OSError):  # Closing flushes, which fails on a full disk.
            self._file.close()
