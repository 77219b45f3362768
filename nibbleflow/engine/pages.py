"""Hands out pages of the KV cache, and remembers which tokens full pages hold so that prefixes are shared."""

from collections import OrderedDict
from itertools import count

import numpy as np

from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.kernels.upload import Ints

SCRATCH_PAGE = 0  # written by padding rows, never read by a request
NO_PREFIX = 0


class PagePool:
    """A page is known by its tokens and the serial number of the prefix before it: no hash can collide."""

    def __init__(self, pages: int, share: bool) -> None:
        self.users = np.zeros(pages, np.int32)
        self._share = share
        self._serials = count(NO_PREFIX + 1)
        self._free = list(range(pages - 1, SCRATCH_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # remembered but unused, oldest first
        self._known: dict[tuple[int, bytes], tuple[int, int]] = {}  # to the page and its prefix's serial
        self._key_of: dict[int, tuple[int, bytes]] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def match(self, tokens: Ints) -> tuple[list[int], int]:
        """The pages that hold the start of `tokens`, and that prefix's serial number."""
        pages = []
        prefix = NO_PREFIX
        for content in _page_contents(tokens):
            if (entry := self._known.get((prefix, content))) is None:
                break
            pages.append(entry[0])
            prefix = entry[1]
        return pages, prefix

    def idle_among(self, pages: list[int]) -> int:
        return int(np.count_nonzero(self.users[pages] == 0))

    def hold(self, pages: list[int]) -> None:
        held = np.array(pages, np.intp)
        for page in held[self.users[held] == 0].tolist():
            del self._idle[page]
        self.users[held] += 1

    def take(self, wanted: int) -> list[int]:
        while len(self._free) < wanted:
            page, _ = self._idle.popitem(last=False)
            del self._known[self._key_of.pop(page)]
            self._free.append(page)
        pages = self._free[len(self._free) - wanted :]
        del self._free[len(self._free) - wanted :]
        self.users[pages] = 1
        return pages

    def publish(self, prefix: int, tokens: Ints, pages: Ints) -> int:
        """Offers full pages that continue `prefix`, and returns the longer prefix's serial number."""
        for content, page in zip(_page_contents(tokens) if self._share else (), pages.tolist(), strict=False):
            if (key := (prefix, content)) not in self._known:
                self._known[key] = (page, next(self._serials))
                self._key_of[page] = key
            prefix = self._known[key][1]
        return prefix

    def release(self, pages: Ints) -> None:
        self.users[pages] -= 1
        for page in pages[self.users[pages] == 0][
            ::-1
        ].tolist():  # a prefix's end is evicted before its start
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def forget(self) -> None:
        self._free += self._idle
        self._idle.clear()
        self._known.clear()
        self._key_of.clear()


def _page_contents(tokens: Ints) -> list[bytes]:
    whole = np.ascontiguousarray(tokens[: len(tokens) // PAGE_SIZE * PAGE_SIZE], np.int32)
    return whole.view(f"V{4 * PAGE_SIZE}").tolist()
