"""Python's collector of cycles. Planning makes many objects and little garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

#: Python's own figure, some hundreds, has it search the same objects again and again.
OBJECTS_BETWEEN_COLLECTIONS = 100_000
#: So many of those collections pass before the objects that outlived them are searched again.
_YOUNG_BETWEEN_OLDER = 100


def collect_rarely() -> None:
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS, _YOUNG_BETWEEN_OLDER)


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """The caller's setting is put back, and one that is already high, or off, is left alone."""
    if not 0 < (own := gc.get_threshold())[0] < OBJECTS_BETWEEN_COLLECTIONS:
        yield
        return
    collect_rarely()
    try:
        yield
    finally:
        gc.set_threshold(*own)
