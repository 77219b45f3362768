"""Allocates pages of the KV cache, and keeps full pages in a prefix cache so that requests share them."""

from collections import OrderedDict
from itertools import count

import numpy as np

from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.kernels.upload import IntArray

SCRATCH_PAGE = 0  # written by padding rows, never read by a request
NO_PREFIX = 0  # the id of the empty prefix

PageKey = tuple[int, bytes]  # the id of the prefix before a page, and the page's tokens


class PagePool:
    """The page allocator and the prefix cache.

    Each cached prefix gets a serial number as its id. A page's key is its tokens and the id of the prefix
    before it, so no hash can collide.
    """

    def __init__(self, num_pages: int, enable_prefix_cache: bool) -> None:
        self.ref_counts = np.zeros(num_pages, np.int32)  # each page's reference count
        self._enable_prefix_cache = enable_prefix_cache
        self._prefix_ids = count(NO_PREFIX + 1)
        self._free = list(range(num_pages - 1, SCRATCH_PAGE, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached but unused, oldest first
        self._cache: dict[PageKey, tuple[int, int]] = {}  # to the page and the id of the prefix that it ends
        self._key_of_page: dict[int, PageKey] = {}

    @property
    def num_available(self) -> int:
        """The number of pages that are free or can be evicted."""
        return len(self._free) + len(self._evictable)

    def match_prefix(self, token_ids: IntArray) -> tuple[list[int], list[int]]:
        """Return the cached pages that hold the start of `token_ids`, and the ids of their prefixes.

        The first id is that of the empty prefix, and the last that of all the pages.
        """
        pages = []
        prefix_ids = [NO_PREFIX]
        for content in _page_contents(token_ids):
            entry = self._cache.get((prefix_ids[-1], content))
            if entry is None:
                break
            pages.append(entry[0])
            prefix_ids.append(entry[1])
        return pages, prefix_ids

    def count_evictable(self, pages: list[int]) -> int:
        """Count how many of these cached pages no request uses."""
        return int(np.count_nonzero(self.ref_counts[pages] == 0))

    def acquire(self, pages: list[int]) -> None:
        """Add a reference to each of these cached pages, which protects it from eviction."""
        indices = np.array(pages, np.intp)
        for page in indices[self.ref_counts[indices] == 0].tolist():
            del self._evictable[page]
        self.ref_counts[indices] += 1

    def allocate(self, num_pages: int) -> list[int]:
        """Return new pages with one reference each, evicting the least recently used if too few are free."""
        while len(self._free) < num_pages:
            page, _ = self._evictable.popitem(last=False)
            del self._cache[self._key_of_page.pop(page)]
            self._free.append(page)
        start = len(self._free) - num_pages
        pages = self._free[start:]
        del self._free[start:]
        self.ref_counts[pages] = 1
        return pages

    def cache_pages(self, prefix_id: int, token_ids: IntArray, pages: IntArray) -> int:
        """Cache full pages that continue a prefix, and return the longer prefix's id."""
        if not self._enable_prefix_cache:
            return prefix_id
        for content, page in zip(_page_contents(token_ids), pages.tolist(), strict=False):
            key = (prefix_id, content)
            if key not in self._cache:
                self._cache[key] = (page, next(self._prefix_ids))
                self._key_of_page[page] = key
            prefix_id = self._cache[key][1]
        return prefix_id

    def release(self, pages: IntArray) -> None:
        """Drop a reference to each page. An unused page becomes evictable if it is cached, and else free."""
        self.ref_counts[pages] -= 1
        unused = pages[self.ref_counts[pages] == 0]
        for page in unused[::-1].tolist():  # a prefix's end is evicted before its start
            if page in self._key_of_page:
                self._evictable[page] = None
            else:
                self._free.append(page)

    def reset_prefix_cache(self) -> None:
        """Empty the prefix cache."""
        self._free += self._evictable
        self._evictable.clear()
        self._cache.clear()
        self._key_of_page.clear()


def _page_contents(token_ids: IntArray) -> list[bytes]:
    """Return the tokens of each full page as bytes."""
    length = len(token_ids) // PAGE_SIZE * PAGE_SIZE
    full_pages = np.ascontiguousarray(token_ids[:length], np.int32)
    return full_pages.view(f"V{4 * PAGE_SIZE}").tolist()
