/* The CRCs of many ranges. This is C for its carry-less multiplications; without it, fallback.py calls zlib.
 *
 * It runs without the GIL, so another thread could change an array under it: each offset is read once,
 * and checked as it is used.
 *
 * A wheel built on any Python must run on 3.11, and Py_LIMITED_API does not ensure that. So use no '#'
 * format, which fails there if built on 3.13 or later, and no Py_RETURN_NONE, which the headers of 3.12
 * and 3.13.0 define without the reference that 3.11 counts.
 *
 * The register is reflected: its top bit is x^0. A 16-bit CRC is the 32-bit one whose polynomial is x^16
 * times its own, so one code serves both.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define WITH_CLMUL __attribute__((target("pclmul,ssse3")))
#define WITH_WIDE_CLMUL __attribute__((target("pclmul,vpclmulqdq,avx2")))
#endif

#ifdef __GNUC__
#define PREFETCH __builtin_prefetch
#else
#define PREFETCH (void)
#endif

enum { BLOCK = 16, LANES = 4, WIDE_LANES = 8, RANGES_AHEAD = 8 };

typedef struct {
    uint32_t polynomial, ones;
    uint32_t tables[8][256];             /* [n][b] is the remainder of byte b followed by n zero bytes */
    uint64_t factors[WIDE_LANES + 1][2]; /* [n] moves a block n blocks ahead */
    uint8_t *mask;                       /* followed by zeros, so that it can be read a block at a time */
    size_t mask_size;
} Crc;

/* Returns the register after a range. */
typedef uint32_t Update(const Crc *crc, uint32_t value, const uint8_t *range, size_t size);

static uint32_t times_x(const Crc *crc, uint32_t value, int times)
{
    while (times--)
        value = value >> 1 ^ (value & 1 ? crc->polynomial : 0);
    return value;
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

    /* A block's first half is worth x^64 more than its second. A reflected product gains an x. */
    uint32_t power = times_x(crc, 1u << 31, 64 - 1);
    for (int n = 1; n <= WIDE_LANES; n++) {
        crc->factors[n][1] = (uint64_t)(power = times_x(crc, power, 64)) << 32;
        crc->factors[n][0] = (uint64_t)(power = times_x(crc, power, 64)) << 32;
    }
}

/* Compilers make one load of this, whatever the alignment and the machine's byte order. */
static inline uint64_t little_endian(const uint8_t *p)
{
    return (uint64_t)p[0] | (uint64_t)p[1] << 8 | (uint64_t)p[2] << 16 | (uint64_t)p[3] << 24 |
           (uint64_t)p[4] << 32 | (uint64_t)p[5] << 40 | (uint64_t)p[6] << 48 | (uint64_t)p[7] << 56;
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

static uint32_t update_by_tables(const Crc *crc, uint32_t value, const uint8_t *range, size_t size)
{
    size_t at = 0;
    for (; size - at >= 8; at += 8)
        value = update_word(crc, value, little_endian(range + at) | little_endian(mask_at(crc, at)));
    for (; at < size; at++)
        value = value >> 8 ^ crc->tables[0][(value ^ (range[at] | *mask_at(crc, at))) & 0xFF];
    return value;
}

#ifdef WITH_CLMUL
#define LOAD(address) _mm_loadu_si128((const void *)(address))

static inline __m128i block_at(const Crc *crc, const uint8_t *range, size_t at)
{
    return _mm_or_si128(LOAD(range + at), LOAD(mask_at(crc, at)));
}

/* Returns a block that leaves the same remainder as `earlier` and `later`, which is `distance` blocks on. */
WITH_CLMUL static inline __m128i fold(const Crc *crc, __m128i earlier, int distance, __m128i later)
{
    later = _mm_xor_si128(later, _mm_clmulepi64_si128(earlier, LOAD(crc->factors[distance]), 0x00));
    return _mm_xor_si128(later, _mm_clmulepi64_si128(earlier, LOAD(crc->factors[distance]), 0x11));
}

/* Returns the register after a range, given one block that stands for all before `at`. */
WITH_CLMUL static inline uint32_t finish(const Crc *crc, __m128i folded, const uint8_t *range, size_t at, size_t size)
{
    for (; size - at >= LANES * BLOCK; at += LANES * BLOCK) {
        __m128i later = block_at(crc, range, at + (LANES - 1) * BLOCK);
        for (int lane = 0; lane < LANES - 1; lane++)
            later = fold(crc, block_at(crc, range, at + lane * BLOCK), LANES - 1 - lane, later);
        folded = fold(crc, folded, LANES, later);
    }
    for (; size - at >= BLOCK; at += BLOCK)
        folded = fold(crc, folded, 1, block_at(crc, range, at));

    /* The last bytes push as many out of the front of the block, and those are folded. -1 selects a zero. */
    static const int8_t indices[3 * BLOCK] = {
        -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1,
         0,  1,  2,  3,  4,  5,  6,  7,  8,  9, 10, 11, 12, 13, 14, 15,
        -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1,
    };
    __m128i to_back = LOAD(indices + (size - at)), to_front = LOAD(indices + BLOCK + (size - at));
    __m128i last = _mm_and_si128(block_at(crc, range, size - BLOCK), _mm_cmplt_epi8(to_front, _mm_setzero_si128()));
    folded = fold(crc, _mm_shuffle_epi8(folded, to_back), 1, _mm_or_si128(_mm_shuffle_epi8(folded, to_front), last));

    uint64_t halves[2];
    _mm_storeu_si128((void *)halves, folded);
    return update_word(crc, update_word(crc, 0, halves[0]), halves[1]);
}

WITH_CLMUL static uint32_t update_by_folding(const Crc *crc, uint32_t value, const uint8_t *range, size_t size)
{
    if (size < BLOCK)
        return update_by_tables(crc, value, range, size);
    return finish(crc, _mm_xor_si128(block_at(crc, range, 0), _mm_cvtsi32_si128((int)value)), range, BLOCK, size);
}

WITH_WIDE_CLMUL static inline __m256i pair_at(const Crc *crc, const uint8_t *range, size_t at)
{
    return _mm256_or_si256(_mm256_loadu_si256((const void *)(range + at)),
                           _mm256_loadu_si256((const void *)mask_at(crc, at)));
}

WITH_WIDE_CLMUL static inline __m256i fold_pair(const Crc *crc, __m256i earlier, int distance, __m256i later)
{
    __m256i factors = _mm256_broadcastsi128_si256(LOAD(crc->factors[distance]));
    later = _mm256_xor_si256(later, _mm256_clmulepi64_epi128(earlier, factors, 0x00));
    return _mm256_xor_si256(later, _mm256_clmulepi64_epi128(earlier, factors, 0x11));
}

/* Folds two blocks with each instruction, in lanes that are independent so that their multiplications overlap. */
WITH_WIDE_CLMUL static uint32_t update_by_wide_folding(const Crc *crc, uint32_t value, const uint8_t *range, size_t size)
{
    enum { PAIR = 2 * BLOCK, PAIRS = WIDE_LANES / 2 };
    if (size < PAIRS * PAIR)
        return update_by_folding(crc, value, range, size);
    size_t at = 0;
    __m256i pairs[PAIRS];
    for (int pair = 0; pair < PAIRS; pair++, at += PAIR)
        pairs[pair] = pair_at(crc, range, at);
    pairs[0] = _mm256_xor_si256(pairs[0], _mm256_setr_epi32((int)value, 0, 0, 0, 0, 0, 0, 0));
    while (size - at >= PAIRS * PAIR)
        for (int pair = 0; pair < PAIRS; pair++, at += PAIR)
            pairs[pair] = fold_pair(crc, pairs[pair], WIDE_LANES, pair_at(crc, range, at));

    __m256i folded = pairs[PAIRS - 1];
    for (int pair = 0; pair < PAIRS - 1; pair++)
        folded = fold_pair(crc, pairs[pair], 2 * (PAIRS - 1 - pair), folded);
    return finish(crc, fold(crc, _mm256_castsi256_si128(folded), 1, _mm256_extracti128_si256(folded, 1)), range, at, size);
}
#endif

static Update *choose_update(void)
{
#ifdef WITH_CLMUL
    if (__builtin_cpu_supports("vpclmulqdq") && __builtin_cpu_supports("avx2"))
        return update_by_wide_folding;
    if (__builtin_cpu_supports("pclmul"))
        return update_by_folding;
#endif
    return update_by_tables;
}

/* Returns the number of ranges before the first that is outside the data or shorter than the mask. */
static Py_ssize_t update_ranges(const Crc *crc, const Py_buffer *data, const volatile int64_t *starts,
                                const volatile int64_t *stops, uint32_t *states, Py_ssize_t count)
{
    Update *update = choose_update();
    const uint8_t *bytes = data->buf;
    for (Py_ssize_t row = 0; row < count; row++) {
        int64_t start = starts[row], stop = stops[row];
        if (start < 0 || stop < start || stop > data->len || (size_t)(stop - start) < crc->mask_size)
            return row;
        /* The start of a range is seldom in this core's cache. Asking for any address is harmless. */
        if (row + RANGES_AHEAD < count)
            PREFETCH((const void *)((uintptr_t)bytes + (uintptr_t)starts[row + RANGES_AHEAD]));
        states[row] = update(crc, states[row] ^ crc->ones, bytes + start, (size_t)(stop - start)) ^ crc->ones;
    }
    return count;
}

static PyObject *crcs(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer data, starts, stops, states, mask;
    unsigned int polynomial;
    int width;
    if (!PyArg_ParseTuple(args, "y*y*y*w*Iiy*", &data, &starts, &stops, &states, &polynomial, &width, &mask))
        return NULL;

    Py_ssize_t done, count = states.len / (Py_ssize_t)sizeof(uint32_t);
    Crc crc = {.mask = PyMem_Calloc((size_t)mask.len + 2 * BLOCK, 1), .mask_size = (size_t)mask.len};
    if (!crc.mask) {
        PyErr_NoMemory();
    } else if (width != 16 && width != 32) {
        PyErr_Format(PyExc_ValueError, "a CRC has 16 or 32 bits, not %d", width);
    } else if (starts.len != count * (Py_ssize_t)sizeof(int64_t) || stops.len != starts.len) {
        PyErr_SetString(PyExc_ValueError, "the arrays differ in length");
    } else {
        memcpy(crc.mask, mask.buf, crc.mask_size);
        Py_BEGIN_ALLOW_THREADS
        prepare(&crc, polynomial, width);
        done = update_ranges(&crc, &data, starts.buf, stops.buf, states.buf, count);
        Py_END_ALLOW_THREADS
        if (done < count)
            PyErr_SetString(PyExc_ValueError, "a range is outside the data or too short");
    }
    PyMem_Free(crc.mask);
    Py_buffer *buffers[] = {&data, &starts, &stops, &states, &mask};
    for (size_t each = 0; each < sizeof buffers / sizeof *buffers; each++)
        PyBuffer_Release(buffers[each]);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"crcs", crcs, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ibwire.bulk._crcs", .m_methods = methods};

PyMODINIT_FUNC PyInit__crcs(void)
{
    return PyModuleDef_Init(&definition);
}
