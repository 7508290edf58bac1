"""Remembers what was worked out about a line, for later lines that differ only in their digits.

A line's shape is the line with every digit as 0: `step 000 | loss 0.00`. Nearly all of a training
log's lines have one of a few shapes.
"""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Together these bound the memory of each cache.
_MAX_SHAPES = 256
_MAX_SHAPE_CHARS = 1000
_ZEROS = bytes.maketrans(b"123456789", b"000000000")


def by_shape(function: Callable[[str], T]) -> Callable[[str], T | None]:
    """Make a function of a line run on the line's shape instead, and remember the result.

    The result is None for a very long line and for a shape that has not been seen lately, so None
    must stand for "read the line in full". Several threads may call the new function at once.
    """
    known: dict[bytes, T] = {}
    # Work on a shape is wasted unless it comes again, and in free text few shapes do.
    seen_once: set[int] = set()

    def look_up(line: str) -> T | None:
        if len(line) > _MAX_SHAPE_CHARS:
            return None
        # Bytes are translated many times faster than text that is not ASCII, such as a bar.
        shape = line.encode("utf-8", "surrogatepass").translate(_ZEROS)
        if (result := known.get(shape)) is not None or shape in known:
            return result
        if hash(shape) not in seen_once:
            if len(seen_once) >= _MAX_SHAPES:
                seen_once.clear()
            seen_once.add(hash(shape))
            return None
        if len(known) >= _MAX_SHAPES:
            known.clear()
        result = known[shape] = function(shape.decode("utf-8", "surrogatepass"))
        return result

    return look_up
