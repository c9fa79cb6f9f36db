"""Dynamic programming without the GIL. Tables are C-ordered (S, A); the caller checks shapes."""

from libc.stdint cimport int32_t, int64_t, uint8_t

from fqi._core.simd cimport active_path, signal_raised


cdef extern from "dp.hpp" namespace "fqi" nogil:
    ctypedef int (*SignalCheck)() noexcept nogil

    cdef cppclass Transitions:
        Transitions(
            int64_t, int64_t, const int64_t*, const int32_t*, const double*, const uint8_t*
        ) except +
        bint diagonal()

    cdef struct Iteration:
        double discount
        double ent_wt
        int64_t max_backups
        double stop_below

    cdef struct Progress:
        int64_t backups
        double change

    cdef struct Episode:
        const double* initial
        int64_t horizon
        double discount

    Progress q_iteration(
        int, const Transitions&, const Iteration&, const double*, double*, const Episode*, double*,
        SignalCheck,
    ) except +
    void soft_policy(int, const Transitions&, const double*, double, double*) except +
    void policy_visitation(
        int, const Transitions&, const Episode&, const double*, double*, SignalCheck
    ) except +


cdef class Dynamics:
    """The kernels of one MDP. It holds no scratch space, so threads may share it."""

    cdef Transitions* transitions
    cdef object borrowed
    cdef const double[::1] initial
    cdef int64_t horizon
    cdef double discount

    def __cinit__(
        self,
        const int64_t[::1] row_start not None,
        const int32_t[::1] successor not None,
        const double[::1] prob not None,
        const uint8_t[:, ::1] allowed not None,
        *,
        const double[::1] initial not None,
        int64_t horizon,
        double discount,
    ):
        self.borrowed = row_start, successor, prob, allowed
        self.initial, self.horizon, self.discount = initial, horizon, discount
        self.transitions = new Transitions(
            allowed.shape[0], allowed.shape[1],
            &row_start[0], &successor[0], &prob[0], &allowed[0, 0],
        )

    def __dealloc__(self):
        del self.transitions

    @property
    def layout(self):
        return "diagonal" if self.transitions.diagonal() else "csr"

    def iterate(
        self,
        const double[:, ::1] reward not None,  # IN
        double[:, ::1] q not None,             # IN and OUT
        *,
        double ent_wt,
        int64_t max_backups,
        double stop_below,
    ):
        """Back Q up until it changes by less than `stop_below`. Return (backups, last change)."""
        cdef Iteration how = Iteration(self.discount, ent_wt, max_backups, stop_below)
        cdef Progress progress
        with nogil:
            progress = q_iteration(
                active_path(), self.transitions[0], how, &reward[0, 0], &q[0, 0], NULL, NULL,
                signal_raised,
            )
        return progress.backups, progress.change

    def adversary(
        self,
        const double[:, ::1] reward not None,  # IN
        double[:, ::1] q not None,             # IN and OUT
        double[:, ::1] weights not None,       # OUT
        *,
        double ent_wt,
        double stop_below,
        double visitation_discount,
    ):
        """Up to `horizon` backups, then the visitation of the resulting policy."""
        cdef Iteration how = Iteration(self.discount, ent_wt, self.horizon, stop_below)
        cdef Episode episode = Episode(&self.initial[0], self.horizon, visitation_discount)
        with nogil:
            q_iteration(
                active_path(), self.transitions[0], how, &reward[0, 0], &q[0, 0], &episode,
                &weights[0, 0], signal_raised,
            )

    def policy(
        self,
        const double[:, ::1] q not None,  # IN
        double[:, ::1] policy not None,   # OUT
        *,
        double ent_wt,
    ):
        with nogil:
            soft_policy(active_path(), self.transitions[0], &q[0, 0], ent_wt, &policy[0, 0])

    def visitation(
        self,
        const double[:, ::1] policy not None,  # IN
        double[:, ::1] visitation not None,    # OUT
        *,
        double discount,
    ):
        cdef Episode episode = Episode(&self.initial[0], self.horizon, discount)
        with nogil:
            policy_visitation(
                active_path(), self.transitions[0], episode, &policy[0, 0], &visitation[0, 0],
                signal_raised,
            )
