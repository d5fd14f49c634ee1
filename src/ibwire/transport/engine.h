/* Hints for the cache, and inline reference counts. They make the compiled engine faster, and change no result. */

#include <stdint.h>
#include <string.h>

#ifdef __GNUC__
#define ALWAYS_INLINE static inline __attribute__((always_inline))

ALWAYS_INLINE void hint(uintptr_t address) {
    __builtin_prefetch((void *)address);
    /* GCC would drop a function that only prefetches, as having no effect. */
    __asm__ volatile("");
}

ALWAYS_INLINE void prefetch(void *start, size_t size) {
#pragma GCC unroll 8
    for (size_t at = 0; at < size; at += 64)
        hint((uintptr_t)start + at);
    hint((uintptr_t)start + size - 1);
}

ALWAYS_INLINE void prefetch_slot(PyObject *list, Py_ssize_t at) {
    if (list == Py_None)
        return;
    /* The stable ABI does not promise that the address of the items follows the size, but a wrong hint is harmless. */
    uintptr_t items;
    memcpy(&items, (PyVarObject *)list + 1, sizeof items);
    hint(items + sizeof(PyObject *) * (at < 0 ? at + Py_SIZE(list) : at));
}

ALWAYS_INLINE void prefetch_items(PyObject *list, Py_ssize_t at, Py_ssize_t count, size_t size) {
    if (list == Py_None)
        return;
    if (at < 0)
        at = at + Py_SIZE(list) < 0 ? 0 : at + Py_SIZE(list);
    for (; count > 0 && at < Py_SIZE(list); count--)
        prefetch(PyList_GetItem(list, at++), size);
}

#if SIZEOF_VOID_P == 8 && !defined(Py_GIL_DISABLED) && !defined(Py_REF_DEBUG)
/* For the stable ABI of 3.11, Cython changes each count by a call, since a later Python may have made the object
   immortal. The low 32 bits of its count are then negative (PEP 683). */
typedef int64_t __attribute__((may_alias)) reference_count;

ALWAYS_INLINE void add_reference(void *object) {
    reference_count *count = object;
    if ((int32_t)*count >= 0)
        ++*count;
}

ALWAYS_INLINE void drop_reference(void *object) {
    reference_count *count = object;
    if (__builtin_expect((int32_t)*count > 1, 1))
        --*count;
    else if ((int32_t)*count >= 0)
        Py_DecRef(object);
}

ALWAYS_INLINE void drop_any_reference(void *object) {
    if (object)
        drop_reference(object);
}

#undef Py_INCREF
#undef Py_DECREF
#undef Py_XDECREF
#define Py_INCREF(object) add_reference(object)
#define Py_DECREF(object) drop_reference(object)
#define Py_XDECREF(object) drop_any_reference(object)
#endif

#else
#define prefetch(start, size)
#define prefetch_slot(list, at)
#define prefetch_items(list, at, count, size)
#endif
