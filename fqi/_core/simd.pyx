"""Which instruction set the kernels use, and their way back to Python for Ctrl-C."""

cdef extern from "Python.h":
    int PyErr_CheckSignals()

cdef extern from "runtime/runtime.hpp":
    int widest_path "fqi::widest_path"()
    const char* FQI_SOURCE_DIGEST

SOURCE_DIGEST = FQI_SOURCE_DIGEST.decode()
SUPPORTED = ("baseline", "avx2", "avx512")[:widest_path() + 1]

cdef int _path = widest_path()


def active():
    """The name of the path in use."""
    return SUPPORTED[_path]


def use(name):
    """Switch to one of the SUPPORTED paths."""
    global _path
    if name not in SUPPORTED:
        raise ValueError(f"this CPU has no path {name!r}; choose from {', '.join(SUPPORTED)}")
    _path = SUPPORTED.index(name)


cdef int active_path() noexcept nogil:
    return _path


cdef int signal_raised() noexcept nogil:
    # The exception stays pending until the kernel has unwound.
    with gil:
        return PyErr_CheckSignals() != 0
