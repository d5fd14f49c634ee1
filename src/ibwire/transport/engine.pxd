# What engine.py takes from C when it is compiled.

cdef extern from "engine.h":
    # Each starts to load some memory into the CPU's cache: the first bytes of an object; any bytes; a list's pointer
    # to one item; the first bytes of some items. A list may be None, and a negative place counts from its end.
    void prefetch(object, size_t size) noexcept nogil
    void prefetch_bytes "prefetch"(void *start, size_t size) noexcept nogil
    void prefetch_slot(object, Py_ssize_t at) noexcept nogil
    void prefetch_items(object, Py_ssize_t at, Py_ssize_t count, size_t size) noexcept nogil
