// Follows each codec's fragment, in its namespace, and fills in what the fragment may leave out.

#if defined(STAGED_LEVELS)
enum { TABLE_FLOATS = STAGED_LEVELS };

inline void stage_levels(threadgroup float* levels, uint index, uint threads) {
    for (uint i = index; i < TABLE_FLOATS; i += threads) levels[i] = LEVELS[i];
}
#else
enum { TABLE_FLOATS = 1 };

inline void stage_levels(threadgroup float* levels, uint index, uint threads) {}

inline void decode(device const uchar* page, uint token, uint channel,
                   threadgroup const float* levels, thread float4* out) {
    decode(page, token, channel, out);
}
#endif

#if defined(PAGE_NOTES)
enum { NOTES = PAGE_NOTES };
#else
enum { NOTES = MEAN_NOTES };

inline void prepare(PageTokens tokens, uint token, threadgroup float* notes) {
    find_mean(tokens, token, notes);
}
#endif

#if defined(PLAIN_HALVES)
enum { IS_PLAIN = PLAIN_HALVES };
#else
enum { IS_PLAIN = 0 };
#endif

#undef STAGED_LEVELS
#undef PAGE_NOTES
#undef PLAIN_HALVES
