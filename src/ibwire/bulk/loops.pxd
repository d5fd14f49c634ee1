# What loops.py takes from C when it is compiled.

cdef extern from *:
    # Starts to load a byte into the CPU's cache.
    void prefetch "__builtin_prefetch"(const void *address) noexcept nogil
