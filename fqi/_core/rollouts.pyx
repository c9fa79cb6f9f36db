"""Episodes drawn from a sparse MDP, without the GIL. The caller checks shapes and values."""

from libc.stdint cimport int32_t, int64_t, uint64_t
from libcpp.algorithm cimport upper_bound
from libcpp.random cimport mt19937_64


cdef inline double uniform(mt19937_64& generator) noexcept nogil:
    # The standard fixes the generator's output, but not that of its distributions.
    return (generator() >> 11) * 2.0 ** -53


cdef inline int64_t pick(const double* prob, int64_t count, double u) noexcept nogil:
    """The entry whose share of [0, 1) holds u. Rounding never picks one of probability 0."""
    cdef int64_t i, last = -1
    for i in range(count):
        if prob[i] > 0:
            last = i
            u -= prob[i]
            if u < 0:
                break
    return last


def roll_out(
    rows,                                           # IN: the MDP's Transitions
    const double[::1] initial_cumulative not None,  # IN, (S,), ending in exactly 1
    const double[:, ::1] policy not None,           # IN, (S, A)
    int64_t[:, ::1] steps not None,                 # OUT, (min_steps + horizon - 1, 3): s, a, s'
    *,
    int64_t horizon,
    uint64_t seed,
):
    """Write whole episodes until there are `min_steps` steps, and return how many there are."""
    cdef const int64_t[::1] row_start = rows.row_start
    cdef const int32_t[::1] successor = rows.successor
    cdef const double[::1] prob = rows.prob, end_prob = rows.end_prob
    cdef const double* starts = &initial_cumulative[0]
    cdef int64_t num_states = policy.shape[0], num_actions = policy.shape[1]
    cdef int64_t count = 0, s, a, row, first, entry, _step
    cdef mt19937_64 generator = mt19937_64(seed)
    cdef double u
    with nogil:
        while count + horizon <= steps.shape[0]:
            s = upper_bound(starts, starts + num_states, uniform(generator)) - starts
            for _step in range(horizon):
                a = pick(&policy[s, 0], num_actions, uniform(generator))
                steps[count, 0], steps[count, 1] = s, a
                row = s * num_actions + a
                first = row_start[row]
                u = uniform(generator) - end_prob[row]
                entry = -1 if u < 0 else pick(&prob[first], row_start[row + 1] - first, u)
                s = -1 if entry < 0 else successor[first + entry]
                steps[count, 2] = s
                count += 1
                if s < 0:
                    break
    return count
