"""Lists the objects under a prefix, once for all who ask within `sharing_listings`."""

import bisect
import contextlib
import contextvars
from collections.abc import Iterator

from seqio_vocabs.core.storage.base import Listing
from seqio_vocabs.core.storage.systems import buckets_of

_shared: contextvars.ContextVar[dict[tuple[str, bool], Listing] | None] = contextvars.ContextVar("shared", default=None)


@contextlib.contextmanager
def sharing_listings() -> Iterator[None]:
    """Shares listings within the block. None outlives it, so the next dataset sees files that were added since."""
    known = _shared.get()
    token = _shared.set({} if known is None else known)
    try:
        yield
    finally:
        _shared.reset(token)


def list_prefix(prefix: str, is_deep: bool) -> Listing:
    """The objects whose paths start with `prefix`. Unless `is_deep`, those past the next slash may show as folders."""
    buckets, known = buckets_of(prefix), _shared.get()
    assert buckets
    if known is None:
        return buckets.list_prefix(prefix, is_deep)
    for length in range(len(prefix) + 1):
        # A wider listing holds the answer, if it went as far down.
        can_be_flat = not is_deep and "/" not in prefix[length:]
        if wider := known.get((prefix[:length], True)) or (can_be_flat and known.get((prefix[:length], False))):
            first = bisect.bisect_left(wider.files, prefix, key=lambda file: file.path)
            end = bisect.bisect_right(wider.files, prefix, first, key=lambda file: file.path[: len(prefix)])
            return Listing(wider.files[first:end], [folder for folder in wider.folders if folder.startswith(prefix)])
    files, folders = buckets.list_prefix(prefix, is_deep)
    return known.setdefault((prefix, is_deep), Listing(sorted(files), folders))
