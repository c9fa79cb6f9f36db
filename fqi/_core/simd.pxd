cdef int active_path() noexcept nogil
cdef int signal_raised() noexcept nogil
