// How quantised weights are drawn from memory: through how many streams, and how far ahead.
//
// Direct  A prefetch fills the first-level cache, and a core draws the most through four streams.
// Staged  Where such a prefetch waits for memory in the first level's short queue, that queue caps
//         the rate. So lines go to the second level well ahead, and to the first just before use.

#define MAX_STREAMS 4
#define NEAR_LEAD 1024  // Bytes: long enough for the second level to answer.

INLINE void prefetch_lines(const uint8_t *start, int bytes, bool to_second_level) {
    SETTLE_POINTER(start);
    EACH(line, (bytes + CACHE_LINE - 1) / CACHE_LINE) {
        if (to_second_level) {
            __builtin_prefetch(start + line * CACHE_LINE, 0, 2);
        } else {
            __builtin_prefetch(start + line * CACHE_LINE);
        }
    }
}

// For a reader that is about to take `bytes` at `next`.
INLINE void prefetch_stream(const uint8_t *next, ptrdiff_t lead, int bytes) {
    prefetch_lines(next + lead, bytes, STAGED_PREFETCH);
    if (STAGED_PREFETCH) prefetch_lines(next + NEAR_LEAD, bytes, false);
}

// Where arithmetic sets the pace, two are enough, and leave more of the cache to the inputs.
INLINE size_t stream_count(size_t inputs) {
    return inputs <= 2 && !STAGED_PREFETCH ? MAX_STREAMS : 2;
}

// Decoders skip about within a block, so the lead grows with it. A direct one is kept short: with
// one input the streams advance as fast as memory allows, and a longer lead only crowds the queue.
INLINE size_t prefetch_lead(size_t block_bytes, size_t inputs) {
    if (STAGED_PREFETCH) return block_bytes + 3072;
    return inputs == 1 ? block_bytes / 2 + 128 : block_bytes * 3 / 4 + 640;
}
