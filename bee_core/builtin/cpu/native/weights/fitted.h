// Fitting a block of inputs to 16-bit sums, in AVX2. arithmetic.h gives the reason and the layout.
//
// Sums    Of a run's eight columns, 0, 1, 4 and 5 go to one sum and the others to the second.
// Value   scale * multiplier * byte, where the multiplier is the least that keeps both of a sum's
//         pairs of magnitudes within PAIR_LIMIT. Rounding adds at most 1 to a pair.
// Error   Less variance than with one scale for the block: 0.86 times as much for Gaussian inputs,
//         and far less for inputs with outliers.

#define PAIR_LIMIT 126
#define FITTED_COLUMNS 32  // At a time: four runs, and so a vector of sums.

// Small enough that a block's product fits 32 bits, with the factors of a scheme that has them.
INLINE float greatest_multiplier(scheme s) { return s.block > s.group ? 32 : 4096; }

// For each sum, its greater pair of magnitudes. Compared as integers, so that a NaN is greatest.
INLINE __m256i greater_pairs(const float *values) {
    __m256 sizes[4];
    EACH(run, 4) sizes[run] = (__m256)(load_words(values + 8 * run) & INT32_MAX);
    __m256i early = (__m256i)_mm256_hadd_ps(sizes[0], sizes[1]);
    __m256i late = (__m256i)_mm256_hadd_ps(sizes[2], sizes[3]);
    return _mm256_max_epi32(_mm256_permute2x128_si256(early, late, 0x20),
                            _mm256_permute2x128_si256(early, late, 0x31));
}

INLINE float greatest_lane(__m256i sizes) {
    sizes = _mm256_max_epi32(sizes, _mm256_permute2x128_si256(sizes, sizes, 1));
    sizes = _mm256_max_epi32(sizes, _mm256_shuffle_epi32(sizes, 0x4e));
    return ((floats)_mm256_max_epi32(sizes, _mm256_shuffle_epi32(sizes, 0xb1)))[0];
}

// Each value times its sum's inverse, as bytes: the runs' first steps, then their second steps.
INLINE __m256i round_runs(const float *values, floats inverses) {
    __m256i runs[4];
    EACH(run, 4) {
        ints sums = (ints){0, 0, 1, 1, 0, 0, 1, 1} + 2 * run;
        floats inverse = _mm256_permutevar8x32_ps(inverses, (__m256i)sums);
        runs[run] = _mm256_cvtps_epi32((floats)load_words(values + 8 * run) * inverse);
    }
    return _mm256_packs_epi16(_mm256_packs_epi32(runs[0], runs[1]),
                              _mm256_packs_epi32(runs[2], runs[3]));
}

INLINE __m128i low_half(__m256i lanes) { return _mm256_castsi256_si128(lanes); }
INLINE __m128i high_half(__m256i lanes) { return _mm256_extracti128_si256(lanes, 1); }

INLINE void store_runs(__m256i steps, floats multipliers, int index, int8_t *input, scheme s) {
    __m128i *starts = (__m128i *)(input + s.block + 4) + index;
    __m256i in_order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    store_words(input + index * FITTED_COLUMNS,
                (words)_mm256_permutevar8x32_epi32(steps, in_order));
    __m256i offsets = _mm256_maddubs_epi16(_mm256_set1_epi8((char)operand_zero(s)), steps);
    __m128i total = _mm_add_epi16(low_half(offsets), high_half(offsets));
    _mm_storeu_si128(starts, _mm_sub_epi16(_mm_setzero_si128(), total));
    __m256i whole = _mm256_cvtps_epi32(multipliers);
    _mm_storeu_si128(starts + s.block / FITTED_COLUMNS,
                     _mm_packs_epi32(low_half(whole), high_half(whole)));
}

// A NaN or an infinity among the values ends up in the scale, and so in every output.
INLINE void fit_block(const float *values, int8_t *input, scheme s) {
    __m256i pairs[256 / FITTED_COLUMNS], peaks = _mm256_setzero_si256();
    EACH(i, s.block / FITTED_COLUMNS) {
        pairs[i] = greater_pairs(values + i * FITTED_COLUMNS);
        peaks = _mm256_max_epi32(peaks, pairs[i]);
    }
    const float peak = greatest_lane(peaks), scale = peak / (greatest_multiplier(s) * PAIR_LIMIT);
    memcpy(input + s.block, &scale, sizeof scale);
    EACH(i, s.block / FITTED_COLUMNS) {
        floats needed = _mm256_ceil_ps((floats)pairs[i] / peak * greatest_multiplier(s));
        floats multipliers = _mm256_max_ps(needed, splat_float(1));
        floats inverses = peak > 1e-30f ? 1 / (multipliers * scale) : splat_float(0);
        store_runs(round_runs(values + i * FITTED_COLUMNS, inverses), multipliers, i, input, s);
    }
}
