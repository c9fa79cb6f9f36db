"""A float32 ReLU network with its optimiser, fitted without the GIL. The caller checks shapes."""

from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from fqi._core.simd cimport active_path, signal_raised


cdef extern from "network/mlp.hpp" namespace "fqi" nogil:
    ctypedef int (*SignalCheck)() noexcept nogil

    cdef cppclass Network:
        float* parameter(int64_t, int64_t, int64_t)
        void save() except +
        void restore() except +

    cdef struct Batch:
        const int64_t* state
        const int64_t* action
        const double* target
        const double* weight

    cdef struct Tolerance:
        double atol
        double rtol
        int64_t min_steps
        int64_t steps
        double loss

    cdef cppclass Fitter:
        Fitter(int, int64_t, const float*, const vector[int64_t]&, bint, double, int) except +
        Network net
        bint fit(const Batch&, const int64_t*, int64_t, int64_t, Tolerance&, SignalCheck) except +
        void evaluate(int64_t, double*) except +


cdef class FusedNetwork:
    """`widths` runs from the features to the actions. `features` is None for one-hot states.

    A layer is a (1 + inputs, outputs) matrix whose first row is the bias. A network without hidden
    layers has no bias, and that row must be zero.
    """

    cdef Fitter* fitter
    cdef const float[:, ::1] features

    def __cinit__(self, const float[:, ::1] features, vector[int64_t] widths, *, adam, lr, threads):
        cdef const float* data = NULL
        cdef int64_t num_states = widths[0]
        if features is not None:
            data, num_states = &features[0, 0], features.shape[0]
        self.features = features
        self.fitter = new Fitter(active_path(), num_states, data, widths, adam, lr, threads)

    def __dealloc__(self):
        del self.fitter

    def write_layer(self, int64_t layer, const float[:, ::1] matrix not None):
        cdef Py_ssize_t i, j
        for i in range(matrix.shape[0]):
            for j in range(matrix.shape[1]):
                self.fitter.net.parameter(layer, i, j)[0] = matrix[i, j]

    def read_layer(self, int64_t layer, float[:, ::1] matrix not None):
        cdef Py_ssize_t i, j
        for i in range(matrix.shape[0]):
            for j in range(matrix.shape[1]):
                matrix[i, j] = self.fitter.net.parameter(layer, i, j)[0]

    def evaluate(self, int64_t layer, double[:, ::1] out not None):
        """Write the output of `layer` on every state."""
        with nogil:
            self.fitter.evaluate(layer, &out[0, 0])

    def save(self):
        """Remember the parameters and the optimiser's state, for `restore`."""
        self.fitter.net.save()

    def restore(self):
        self.fitter.net.restore()

    def fit(
        self,
        batch,                        # IN: state, action, target and weight, (N,) each
        int64_t max_steps,
        monitor,                      # IN and OUT
        const int64_t[:, ::1] draws,  # IN, (max_steps, B) rows; None for all in every step
    ):
        """Take up to `max_steps` steps on Σ w (Q(s,a) - y)², advancing the monitor."""
        cdef const int64_t[::1] state = batch.state, action = batch.action
        cdef const double[::1] target = batch.target, weight = batch.weight
        cdef Batch rows = Batch(&state[0], &action[0], &target[0], &weight[0])
        cdef const int64_t* drawn = NULL
        cdef int64_t count = state.shape[0]
        if draws is not None:
            drawn, count = &draws[0, 0], draws.shape[1]
        cdef Tolerance rule = Tolerance(
            monitor.atol, monitor.rtol, monitor.min_steps, monitor.steps, monitor.loss
        )
        cdef bint stopped
        with nogil:
            stopped = self.fitter.fit(rows, drawn, count, max_steps, rule, signal_raised)
        monitor.steps, monitor.loss, monitor.stopped = rule.steps, rule.loss, stopped
