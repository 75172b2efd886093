"""Decorators that compile a hot loop with Numba at its first call, and cache it on disk."""

from collections.abc import Callable
from typing import Any, Protocol, cast

import numba


class KernelDecorator(Protocol):
    def __call__[**Arguments, Result](
        self, function: Callable[Arguments, Result]
    ) -> Callable[Arguments, Result]: ...


def _create_decorator(**options: Any) -> KernelDecorator:
    # Progress is shown by another thread, which needs the GIL.
    return cast("KernelDecorator", numba.njit(cache=True, nogil=True, **options))


# Sums may be reordered, so that they vectorize; infinities and NaN keep their meaning.
# Without forceinline, a kernel that calls another holds a re-optimized copy of it, whose sums can
# have another order. The copy and the original share a symbol, which resolves to whichever was
# loaded first, so results would differ between a cold and a warm disk cache.
kernel = _create_decorator(
    fastmath={"reassoc", "contract", "arcp", "nsz", "afn"}, error_model="numpy", forceinline=True
)
# For searches, whose choices must not depend on how a processor's sums are ordered.
strict_kernel = _create_decorator()
inlined_kernel = _create_decorator(inline="always")
