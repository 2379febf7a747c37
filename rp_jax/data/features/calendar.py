"""The weekday, month and hour of a date, which repeat and so say something about later dates."""

import numpy as np

from rp_jax.core.sparse import Csr

_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
MONTHS = "January February March April May June July August September October November December"

NAMES = (
    *(f"on a {day}" for day in _WEEKDAYS.split()),
    *(f"in {month}" for month in MONTHS.split()),
    *(f"in the hour from {hour}:00" for hour in range(24)),
)
"""The features in words, by id."""

_FIRST_IDS = np.array([0, 7, 7 + 12])
_WEEKDAY_OF_DAY_ZERO = 3  # 1970 began on a Thursday.


def features(seconds: np.ndarray) -> Csr:
    """Three features for each of `[n]` times since 1970, and none where the time is NaN."""
    is_known = np.isfinite(seconds)
    hours = (seconds[is_known] // 3600).astype(np.int64)
    weekdays = (hours // 24 + _WEEKDAY_OF_DAY_ZERO) % 7
    months = hours.astype("datetime64[h]").astype("datetime64[M]").astype(np.int64) % 12
    ids = (np.stack([weekdays, months, hours % 24], axis=1) + _FIRST_IDS).ravel()
    indptr = len(_FIRST_IDS) * np.concatenate([[0], np.cumsum(is_known)])
    return Csr(indptr, ids, np.ones(len(ids), np.float32))
