"""The loops of policy iteration that NumPy cannot express. fqi/dp/choices.py has the notation.

`row_start`, `successor` and `prob` are a CSR matrix with a row per pair, and `owner` is each
pair's state.
"""

from libc.math cimport fabs
from libc.stdint cimport int32_t, int64_t, uint8_t

# What another action must gain on the chosen one, as a factor, so that rounding switches nothing.
cdef double CLEARLY_MORE = 1 + 1e-12


def drift(
    const int64_t[::1] row_start not None,
    const int32_t[::1] successor not None,
    const double[::1] prob not None,
    const int64_t[::1] owner not None,
    const long double[::1] v not None,  # IN
    long double[::1] mean not None,     # OUT
    double[::1] spread not None,        # OUT
):
    """For each pair, Σ P(s') (V(s') - V(s)) and Σ P(s') |V(s') - V(s)|."""
    cdef int64_t pair, i
    cdef long double here, term, total
    cdef double size
    with nogil:
        for pair in range(owner.shape[0]):
            here = v[owner[pair]]
            total = 0
            size = 0
            for i in range(row_start[pair], row_start[pair + 1]):
                term = prob[i] * (v[successor[i]] - here)
                total += term
                size += fabs(<double>term)
            mean[pair] = total
            spread[pair] = size


def improve(
    const int64_t[::1] row_start not None,
    const int32_t[::1] successor not None,
    const double[::1] prob not None,       # without self-loops
    const int64_t[::1] first_pair not None,
    const double[::1] reward not None,
    const double[::1] leaving not None,
    const int64_t[::1] order not None,
    double[::1] x not None,                # IN and OUT, and never negative
    int64_t[::1] chosen not None,          # IN and OUT
    *,
    double discount,
):
    """A Gauss-Seidel sweep of x ← max (r + γPx) / leaving. Return how many choices it changed."""
    cdef int64_t n, s, pair, i, before, switches = 0
    cdef double expected, value
    with nogil:
        for n in range(order.shape[0]):
            s = order[n]
            before = chosen[s]
            for pair in range(first_pair[s], first_pair[s + 1]):
                expected = 0
                for i in range(row_start[pair], row_start[pair + 1]):
                    expected += prob[i] * x[successor[i]]
                value = reward[pair] + discount * expected
                if value > CLEARLY_MORE * x[s] * leaving[pair] and leaving[pair] > 0:
                    x[s] = value / leaving[pair]
                    chosen[s] = pair
            switches += chosen[s] != before
    return switches


def prune(
    const int64_t[::1] column_start not None,
    const int64_t[::1] entering not None,  # the pairs that can enter each state
    const int64_t[::1] owner not None,
    uint8_t[::1] kept not None,            # IN and OUT
    int64_t[::1] count not None,           # IN and OUT: each state's kept pairs
    int64_t[::1] stack not None,           # scratch, one per state
):
    """Drop each pair that can enter a state without kept pairs, until there is none."""
    cdef int64_t s, i, pair, height = 0
    with nogil:
        for s in range(count.shape[0]):
            if count[s] == 0:
                stack[height] = s
                height += 1
        while height:
            height -= 1
            s = stack[height]
            for i in range(column_start[s], column_start[s + 1]):
                pair = entering[i]
                if kept[pair]:
                    kept[pair] = False
                    count[owner[pair]] -= 1
                    if count[owner[pair]] == 0:
                        stack[height] = owner[pair]
                        height += 1
