# What engine.py needs from C when it is compiled: cheap reference counts, and hints for the CPU's cache.

cdef extern from *:
    """
    #if defined(__GNUC__) && SIZEOF_VOID_P == 8 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && !defined(Py_GIL_DISABLED)
    /* For the stable ABI of 3.11, Cython changes each count by a call, since a later Python may have made the object
       immortal. The low 32 bits of its count are then negative (PEP 683). */
    typedef int32_t __attribute__((may_alias)) ibwire_count;

    static inline __attribute__((always_inline)) void ibwire_incref(PyObject *object) {
        ibwire_count *count = (ibwire_count *)object;
        if (*count >= 0) ++*count;
    }

    static inline __attribute__((always_inline)) void ibwire_decref(PyObject *object) {
        ibwire_count *count = (ibwire_count *)object;
        if (__builtin_expect(*count > 1, 1)) --*count;
        else if (*count >= 0) Py_DecRef(object);
    }

    #undef Py_INCREF
    #undef Py_DECREF
    #undef Py_XDECREF
    #define Py_INCREF(object) ibwire_incref((PyObject *)(object))
    #define Py_DECREF(object) ibwire_decref((PyObject *)(object))
    #define Py_XDECREF(object) do { PyObject *ibwire_own = (PyObject *)(object); if (ibwire_own) ibwire_decref(ibwire_own); } while (0)
    #endif

    #ifdef __GNUC__
    #define ibwire_hint(address) __builtin_prefetch(address)
    #else
    #define ibwire_hint(address)
    #endif

    static CYTHON_INLINE void ibwire_prefetch(void *object, size_t size) {
        _Pragma("GCC unroll 8")
        for (size_t at = 0; at < size; at += 64) ibwire_hint((char *)object + at);
        ibwire_hint((char *)object + size - 1);
    }

    /* The stable ABI does not promise that a list's array follows its size, but a wrong hint does no harm. */
    static CYTHON_INLINE void ibwire_prefetch_slot(PyObject *list, Py_ssize_t at) {
        if (list == Py_None) return;
        ibwire_hint((void *)(*(uintptr_t *)((PyVarObject *)list + 1) + sizeof list * (at < 0 ? at + Py_SIZE(list) : at)));
    }

    static CYTHON_INLINE void ibwire_prefetch_items(PyObject *list, Py_ssize_t at, Py_ssize_t count, size_t size) {
        if (list == Py_None) return;
        if (at < 0) at = at + Py_SIZE(list) < 0 ? 0 : at + Py_SIZE(list);
        for (; count > 0 && at < Py_SIZE(list); count--) ibwire_prefetch(PyList_GetItem(list, at++), size);
    }
    """
    # Each starts to load some memory: the first bytes of an object; a list's pointer to one item; the first bytes of
    # some items. A list may be None, and a negative place counts from its end.
    void prefetch "ibwire_prefetch"(object, size_t size) noexcept nogil
    void prefetch_slot "ibwire_prefetch_slot"(object, Py_ssize_t at) noexcept nogil
    void prefetch_items "ibwire_prefetch_items"(object, Py_ssize_t at, Py_ssize_t count, size_t size) noexcept nogil
