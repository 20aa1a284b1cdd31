"""Values that are no measurement: codes for "missing", and wild labels."""

import re

import numpy as np

CODE = re.compile(r"-[1-9]|-?(9{2,}[78]?|7{2,}|8{2,})(\.9+)?")
MOST_CODES = 3
WILD_SHARE, FEWEST_FOR_WILD = 0.03, 15


def _is_end_code(distinct: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the first of these values, sorted either way, is a code."""
    value, rest = distinct[0], distinct[1:]
    if counts[0] < 2 or len(rest) < 2:
        return False
    gap, span = abs(rest[0] - value), abs(rest[-1] - rest[0])
    lone_negative = value < 0 <= rest.min()
    if not CODE.fullmatch(f"{value:.12g}"):
        return bool(lone_negative and len(rest) >= 10 and gap > 2 * span)
    if lone_negative and len(rest) >= 8:
        # A true lowest value is about as near, and as common, as its neighbours.
        spacing = np.median(np.diff(rest[:9]))
        return bool(gap > 4 * spacing or counts[0] > 4 * counts[1:9].max())
    is_price_list = value > 0 and np.mean(np.floor(rest) % 10 == 9) > 0.5
    return bool(gap > span and not is_price_list)


def missing_codes(values: np.ndarray) -> list[float]:
    """Values such as -1 and 999 that are repeated and stand apart. Zero is never one."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    codes: list[float] = []
    while len(distinct) > 2 and len(codes) < MOST_CODES:
        top = int(counts.argmax())
        # scikit-learn's mark for "unlabelled", amid labels of both signs.
        is_spike = distinct[top] == -1 and 0 < top < len(distinct) - 1 and len(distinct) > 10
        if is_spike and counts[top] >= 10 * np.partition(counts, -2)[-2]:
            found = top
        elif _is_end_code(distinct, counts):
            found = 0
        elif _is_end_code(distinct[::-1], counts[::-1]):
            found = len(distinct) - 1
        elif CODE.fullmatch(f"{distinct[0]:.12g}") and _is_end_code(distinct[1:], counts[1:]):
            found = 1  # -998 beside -999
        else:
            break
        codes.append(float(distinct[found]))
        distinct, counts = np.delete(distinct, found), np.delete(counts, found)
    return sorted(codes)


def without(values: np.ndarray, codes: list[float]) -> np.ndarray:
    return np.where(np.isin(values, codes), np.nan, values) if codes else values


def wild(values: np.ndarray) -> np.ndarray:
    """The few values beyond a gap that the tail of the others cannot explain.

    Hill's estimate of a tail's weight is the mean log-gap between its two largest values. A gap
    seven times that arises once in a thousand samples, so a heavy tail keeps its large values.
    """
    present = values[~np.isnan(values)]
    if len(present) < FEWEST_FOR_WILD:
        return np.zeros(len(values), bool)
    distance = np.abs(values - np.median(present))
    logs = -np.sort(-np.log(distance[distance > 0]))
    tail = max(7, len(logs) // 10)
    most = min(max(2, int(WILD_SHARE * len(present))), len(logs) - tail - 1)
    counts, sums = np.arange(1, most + 1), np.concatenate([[0], np.cumsum(logs)])
    weight = (sums[counts + tail] - sums[counts]) / tail - logs[counts + tail]
    apart = counts[logs[counts - 1] - logs[counts] > np.maximum(7 * weight, np.log(5))]
    if not len(apart):
        return np.zeros(len(values), bool)
    return distance > 2 * np.exp(logs[apart[-1]])
