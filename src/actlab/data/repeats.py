"""Removes the passages that a text repeats, so that held-out text is not also in the training bytes.

This is exact-substring deduplication, in about linear time. Windows are hashed at places that the content
picks, so both copies of a passage are hashed at the same places. A window seen before is then compared byte
by byte, and the match is extended both ways.
"""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

WINDOW = 256
"""Shorter repeats stay: names, phrases and idioms are part of the language."""
_CHUNK = 2**18
_WEIGHTS = np.random.PCG64(0).random_raw(WINDOW // 4)


def without_repeats(text: bytes) -> bytes:
    """The text with only the first copy of each passage of WINDOW bytes or more.

    A repeat is always found if it starts a line. Inside a line, one of 512 bytes is missed about once in
    3,000 times, and a longer one far less often.
    """
    kept, end = [], 0
    for start, stop in _repeats(text):
        kept.append(text[end:start])
        end = stop
    return b"".join([*kept, text[end:]])


def _repeats(text: bytes) -> Iterator[tuple[int, int]]:
    if len(text) <= WINDOW:
        return
    data = np.frombuffer(text, np.uint8)
    places, sources = _seen_before(data)
    done = index = 0
    while index < len(places):
        place, source = int(places[index]), int(sources[index])
        index += 1
        if (length := _shared(data[place:], data[source:])) < WINDOW:
            continue  # Two windows with one hash.
        start = place - _shared(data[done:place][::-1], data[:source][::-1])
        start, stop = _trimmed(text, start, place + length)
        yield start, stop
        done, index = stop, max(index, int(np.searchsorted(places, stop)))


def _seen_before(data: NDArray[np.uint8]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The places whose window's hash came earlier, in order, and where each first came."""
    windows, found, hashes = sliding_window_view(data, WINDOW), [], []
    words: NDArray[np.uint64] = np.ndarray(len(windows), "<u8", data.data, strides=(1,))
    for start in range(0, len(windows), _CHUNK):
        picked = (words[start : start + _CHUNK] * (_WEIGHTS[0] | np.uint64(1))) < 2**59  # One place in 32.
        # A line's start, unless the line is blank.
        here, before = data[start : start + len(picked)], data[max(start - 1, 0) : start + len(picked) - 1]
        picked[len(picked) - len(before) :] |= (before == 10) & (here[len(picked) - len(before) :] != 10)
        picked[0] |= start == 0
        found.append(np.flatnonzero(picked) + start)
        hashes.append(windows[found[-1]].view("<u4") @ _WEIGHTS)
    places, keys = np.concatenate(found), np.concatenate(hashes)
    del found, hashes
    ordered = np.sort(keys)  # Far quicker than sorting the places, most of which are then dropped.
    twice = np.isin(
        keys >> np.uint64(38), ordered[1:][ordered[1:] == ordered[:-1]] >> np.uint64(38), kind="table"
    )
    places = places[twice]
    _, first, which = np.unique(keys[twice], return_index=True, return_inverse=True)
    sources = places[first[which]]
    return places[sources < places], sources[sources < places]


def _shared(a: NDArray[np.uint8], b: NDArray[np.uint8]) -> int:
    """The length of the common prefix."""
    done, step, most = 0, 4 * WINDOW, min(len(a), len(b))
    while done < most:
        stop = min(done + step, most)
        if (differs := a[done:stop] != b[done:stop]).any():
            return done + int(differs.argmax())
        done, step = stop, min(2 * step, _CHUNK)
    return most


def _trimmed(text: bytes, start: int, stop: int) -> tuple[int, int]:
    """The range narrowed to whole lines where one ends nearby, and otherwise to whole UTF-8 characters."""
    start = text.find(b"\n", max(start - 1, 0), start + WINDOW // 4) + 1 or start
    stop = text.rfind(b"\n", stop - WINDOW // 4, stop) + 1 or stop
    while text[start] & 0xC0 == 0x80:
        start += 1
    while stop < len(text) and text[stop] & 0xC0 == 0x80:
        stop -= 1
    return start, stop
