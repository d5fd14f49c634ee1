/* The loops of ibwire.bulk. fallback.py has the same functions in Python.
 *
 * They run without the GIL, so another thread could change an array under them: each offset and
 * each length is read once, and checked as it is used.
 *
 * A wheel built on any Python must run on 3.11, and Py_LIMITED_API does not ensure that. So use no '#'
 * format, which fails there if built on 3.13 or later, and no Py_RETURN_NONE, which the headers of 3.12
 * and 3.13.0 define without the reference that 3.11 counts.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define WITH_CLMUL __attribute__((target("pclmul")))
#endif

#ifdef __GNUC__
#define PREFETCH __builtin_prefetch
#else
#define PREFETCH (void)
#endif

#define COUNT(buffer, type) ((buffer).len / (Py_ssize_t)sizeof(type))

/* Compilers make one load of this, whatever the alignment and the machine's byte order. */
static inline uint64_t little_endian(const uint8_t *p)
{
    return (uint64_t)p[0] | (uint64_t)p[1] << 8 | (uint64_t)p[2] << 16 | (uint64_t)p[3] << 24 |
           (uint64_t)p[4] << 32 | (uint64_t)p[5] << 40 | (uint64_t)p[6] << 48 | (uint64_t)p[7] << 56;
}

/* Ranges */

enum { RANGES_AHEAD = 8 };

typedef struct {
    Py_buffer data, starts, stops, results;
} Ranges;

/* Puts a range's result in results[row]. */
typedef void RangeFunction(const void *context, const uint8_t *range, size_t size, void *results, Py_ssize_t row);

static void release(Ranges *ranges)
{
    PyBuffer_Release(&ranges->data);
    PyBuffer_Release(&ranges->starts);
    PyBuffer_Release(&ranges->stops);
    PyBuffer_Release(&ranges->results);
}

static inline PyObject *map_ranges(const Ranges *ranges, Py_ssize_t result_size, int64_t shortest,
                                   RangeFunction *function, const void *context)
{
    const uint8_t *data = ranges->data.buf;
    const volatile int64_t *starts = ranges->starts.buf, *stops = ranges->stops.buf;
    Py_ssize_t count = COUNT(ranges->starts, int64_t), row;
    if (COUNT(ranges->stops, int64_t) != count || ranges->results.len != count * result_size)
        return PyErr_Format(PyExc_ValueError, "the arrays differ in length");

    Py_BEGIN_ALLOW_THREADS
    for (row = 0; row < count; row++) {
        int64_t start = starts[row], stop = stops[row];
        if (start < 0 || stop < start || stop > ranges->data.len || stop - start < shortest)
            break;
        /* The start of a range is seldom in this core's cache. Asking for any address is harmless. */
        if (row + RANGES_AHEAD < count)
            PREFETCH((const void *)((uintptr_t)data + (uintptr_t)starts[row + RANGES_AHEAD]));
        function(context, data + start, (size_t)(stop - start), ranges->results.buf, row);
    }
    Py_END_ALLOW_THREADS

    if (row < count)
        return PyErr_Format(PyExc_ValueError, "range %zd is outside the data or too short", row);
    return Py_NewRef(Py_None);
}

/* CRCs. The register is reflected: its top bit is x^0. A 16-bit CRC is the 32-bit one whose
 * polynomial is x^16 times its own, so one code serves both. */

enum { BLOCK = 16, LANES = 4 };

typedef struct {
    uint32_t polynomial, ones;
    uint32_t tables[8][256]; /* [n][b] is the remainder of byte b followed by n zero bytes */
    uint64_t past_block[2], past_lanes[2]; /* the factors that move a block so far ahead */
    uint8_t *mask; /* followed by a block of zeros, so that it can be read a block at a time */
    size_t mask_size;
} Crc;

static uint32_t times_x(const Crc *crc, uint32_t value, int times)
{
    while (times--)
        value = value >> 1 ^ (value & 1 ? crc->polynomial : 0);
    return value;
}

/* A block's first half is worth x^64 more than its second. A reflected product gains an x. */
static void set_factors(const Crc *crc, uint64_t factors[2], int bytes)
{
    factors[0] = (uint64_t)times_x(crc, 1u << 31, 8 * bytes + 64 - 1) << 32;
    factors[1] = (uint64_t)times_x(crc, 1u << 31, 8 * bytes - 1) << 32;
}

static void prepare(Crc *crc, uint32_t polynomial, int width)
{
    crc->ones = UINT32_MAX >> (32 - width);
    crc->polynomial = 0;
    for (int bit = 0; bit < width; bit++)
        crc->polynomial = crc->polynomial << 1 | (polynomial >> bit & 1);
    for (uint32_t byte = 0; byte < 256; byte++)
        crc->tables[0][byte] = times_x(crc, byte, 8);
    for (int n = 1; n < 8; n++)
        for (int byte = 0; byte < 256; byte++)
            crc->tables[n][byte] = crc->tables[n - 1][byte] >> 8 ^ crc->tables[0][crc->tables[n - 1][byte] & 0xFF];
    set_factors(crc, crc->past_block, BLOCK);
    set_factors(crc, crc->past_lanes, LANES * BLOCK);
}

static inline const uint8_t *mask_at(const Crc *crc, size_t at)
{
    return crc->mask + (at < crc->mask_size ? at : crc->mask_size);
}

static inline uint32_t update_word(const Crc *crc, uint32_t value, uint64_t word)
{
    const uint32_t(*t)[256] = crc->tables;
    word ^= value;
    return t[7][word & 0xFF] ^ t[6][word >> 8 & 0xFF] ^ t[5][word >> 16 & 0xFF] ^ t[4][word >> 24 & 0xFF] ^
           t[3][word >> 32 & 0xFF] ^ t[2][word >> 40 & 0xFF] ^ t[1][word >> 48 & 0xFF] ^ t[0][word >> 56];
}

static inline uint32_t update_tail(const Crc *crc, uint32_t value, const uint8_t *range, size_t at, size_t size)
{
    for (; size - at >= 8; at += 8)
        value = update_word(crc, value, little_endian(range + at) | little_endian(mask_at(crc, at)));
    for (; at < size; at++)
        value = value >> 8 ^ crc->tables[0][(value ^ (range[at] | *mask_at(crc, at))) & 0xFF];
    return value;
}

static void crc_by_tables(const void *context, const uint8_t *range, size_t size, void *results, Py_ssize_t row)
{
    const Crc *crc = context;
    uint32_t *state = (uint32_t *)results + row;
    *state = update_tail(crc, *state ^ crc->ones, range, 0, size) ^ crc->ones;
}

#ifdef WITH_CLMUL
static inline __m128i block_at(const Crc *crc, const uint8_t *range, size_t at)
{
    return _mm_or_si128(_mm_loadu_si128((const void *)(range + at)), _mm_loadu_si128((const void *)mask_at(crc, at)));
}

/* A block that leaves the same remainder as `earlier` and `later` together. */
WITH_CLMUL static inline __m128i fold(__m128i earlier, const uint64_t factors[2], __m128i later)
{
    __m128i both = _mm_loadu_si128((const void *)factors);
    later = _mm_xor_si128(later, _mm_clmulepi64_si128(earlier, both, 0x00));
    return _mm_xor_si128(later, _mm_clmulepi64_si128(earlier, both, 0x11));
}

/* Folds the whole blocks into one, and leaves that one and the last few bytes to the tables. */
WITH_CLMUL static void crc_by_folding(const void *context, const uint8_t *range, size_t size, void *results,
                                      Py_ssize_t row)
{
    if (size < LANES * BLOCK) {
        crc_by_tables(context, range, size, results, row);
        return;
    }
    const Crc *crc = context;
    uint32_t *state = (uint32_t *)results + row;
    size_t at = 0;
    __m128i lanes[LANES]; /* independent, so that their multiplications overlap */
    for (int lane = 0; lane < LANES; lane++, at += BLOCK)
        lanes[lane] = block_at(crc, range, at);
    lanes[0] = _mm_xor_si128(lanes[0], _mm_cvtsi32_si128((int)(*state ^ crc->ones)));
    while (size - at >= LANES * BLOCK)
        for (int lane = 0; lane < LANES; lane++, at += BLOCK)
            lanes[lane] = fold(lanes[lane], crc->past_lanes, block_at(crc, range, at));

    __m128i folded = lanes[0];
    for (int lane = 1; lane < LANES; lane++)
        folded = fold(folded, crc->past_block, lanes[lane]);
    for (; size - at >= BLOCK; at += BLOCK)
        folded = fold(folded, crc->past_block, block_at(crc, range, at));

    uint64_t halves[2];
    _mm_storeu_si128((void *)halves, folded);
    uint32_t value = update_word(crc, update_word(crc, 0, halves[0]), halves[1]);
    *state = update_tail(crc, value, range, at, size) ^ crc->ones;
}
#endif

static RangeFunction *choose_crc_function(void)
{
#ifdef WITH_CLMUL
    if (__builtin_cpu_supports("pclmul"))
        return crc_by_folding;
#endif
    return crc_by_tables;
}

static PyObject *crcs(PyObject *Py_UNUSED(module), PyObject *args)
{
    Ranges ranges;
    unsigned int polynomial;
    int width;
    Py_buffer mask;
    if (!PyArg_ParseTuple(args, "y*y*y*w*Iiy*", &ranges.data, &ranges.starts, &ranges.stops, &ranges.results,
                          &polynomial, &width, &mask))
        return NULL;

    PyObject *result = NULL;
    Crc crc = {.mask = PyMem_Calloc((size_t)mask.len + BLOCK, 1), .mask_size = (size_t)mask.len};
    if (!crc.mask) {
        PyErr_NoMemory();
    } else if (width != 16 && width != 32) {
        PyErr_Format(PyExc_ValueError, "a CRC has 16 or 32 bits, not %d", width);
    } else {
        memcpy(crc.mask, mask.buf, crc.mask_size);
        prepare(&crc, polynomial, width);
        result = map_ranges(&ranges, sizeof(uint32_t), mask.len, choose_crc_function(), &crc);
    }
    PyMem_Free(crc.mask);
    PyBuffer_Release(&mask);
    release(&ranges);
    return result;
}

/* Sums */

static void sum(const void *Py_UNUSED(context), const uint8_t *range, size_t size, void *results, Py_ssize_t row)
{
    uint64_t total = size % 2 ? (uint64_t)range[size - 1] << 8 : 0;
    for (size_t word = 0; word < size / 2; word++)
        total += (uint16_t)(range[2 * word] << 8 | range[2 * word + 1]);
    ((int64_t *)results)[row] = (int64_t)(total % 0xFFFF);
}

static PyObject *sums(PyObject *Py_UNUSED(module), PyObject *args)
{
    Ranges ranges;
    if (!PyArg_ParseTuple(args, "y*y*y*w*", &ranges.data, &ranges.starts, &ranges.stops, &ranges.results))
        return NULL;
    PyObject *result = map_ranges(&ranges, sizeof(int64_t), 0, sum, NULL);
    release(&ranges);
    return result;
}

/* Record lengths */

enum { CACHE_LINE = 64, SMALL_RECORD = 1024, LOOKAHEAD = 4096 };

typedef struct {
    Py_ssize_t at, size, uncounted, shortest, longest;
    int is_big_endian;
} LengthField;

static bool is_valid_field(LengthField field)
{
    return (field.size == 1 || field.size == 2 || field.size == 4) && field.shortest >= field.size &&
           field.at >= 0 && field.at <= field.shortest - field.size && field.uncounted >= 0;
}

static Py_ssize_t find_records(const uint8_t *data, int64_t end, LengthField field, int64_t *bounds, Py_ssize_t limit)
{
    Py_ssize_t count = 0;
    int64_t start = bounds[0] = 0, fetched = 0;
    while (count < limit && end - start >= field.shortest) {
        uint64_t length = 0;
        for (Py_ssize_t n = 0; n < field.size; n++)
            length = length << 8 | data[start + field.at + (field.is_big_endian ? n : field.size - 1 - n)];
        length += (uint64_t)field.uncounted;
        if (length > (uint64_t)(end - start) || (int64_t)length < field.shortest || (int64_t)length > field.longest)
            break;
        bounds[++count] = start += (int64_t)length;

        /* Each step would wait for memory. Among small records it is quicker to fetch every byte ahead. */
        if (length > SMALL_RECORD || end - start < LOOKAHEAD)
            fetched = start + LOOKAHEAD;
        for (; fetched < start + LOOKAHEAD; fetched += CACHE_LINE)
            PREFETCH(data + fetched);
    }
    return count;
}

static PyObject *walk(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer data, bounds;
    LengthField field;
    if (!PyArg_ParseTuple(args, "y*w*nnpnnn", &data, &bounds, &field.at, &field.size, &field.is_big_endian,
                          &field.uncounted, &field.shortest, &field.longest))
        return NULL;

    Py_ssize_t count = -1, limit = COUNT(bounds, int64_t) - 1;
    if (is_valid_field(field) && limit >= 0) {
        Py_BEGIN_ALLOW_THREADS
        count = find_records(data.buf, data.len, field, bounds.buf, limit);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&bounds);
    if (count < 0)
        return PyErr_Format(PyExc_ValueError, "no record can have this length field");
    return PyLong_FromSsize_t(count);
}

static PyMethodDef methods[] = {
    {"crcs", crcs, METH_VARARGS, NULL},
    {"sums", sums, METH_VARARGS, NULL},
    {"walk", walk, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ibwire.bulk._compiled", .m_methods = methods};

PyMODINIT_FUNC PyInit__compiled(void)
{
    return PyModuleDef_Init(&definition);
}
