/* Copying within a job. After its last `move`, a job calls `settle_moves`. */
#define OUTGROWS_CACHES_BYTES (4 << 20)

#ifdef __SSE2__
#include <emmintrin.h>

#define LINE_BYTES 64

/* Stores that go past the caches need not read the lines that they replace. libc keeps them for far larger copies. */
static inline void move(const Job *job, char *to, const char *from, uint64_t length) {
    uint64_t head = -(uintptr_t)to % LINE_BYTES;
    bool apart = to + length <= from || from + length <= to;
    if (job->size_bytes >= OUTGROWS_CACHES_BYTES && length >= 16 * LINE_BYTES && apart) {
        memcpy(to, from, head);
        for (to += head, from += head, length -= head; length >= LINE_BYTES; length -= LINE_BYTES)
            _Pragma("GCC unroll 4") for (int i = 0; i < 4; i++, to += 16, from += 16)
                _mm_stream_si128((__m128i *)to, _mm_loadu_si128((const __m128i *)from));
    }
    memmove(to, from, length);
}
#define settle_moves() _mm_sfence()
#else
#define move(job, to, from, length) memmove(to, from, length)
#define settle_moves()
#endif
