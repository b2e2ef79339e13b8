
// Follows attention.metal, to count what it takes to bring a page's keys into threadgroup memory.
kernel void stage_keys(constant Cache& cache [[buffer(0)]],
                       device const uchar* page [[buffer(1)]],
                       device half4* out [[buffer(2)]],
                       uint index [[thread_index_in_threadgroup]]) {
    threadgroup half4 staged[KEYS * SLAB / 4];
    threadgroup float levels[key_codec::TABLE_FLOATS];
    key_codec::stage_levels(levels, index, THREADS);
    Source source = {PAGE_TOKENS, true, 0, CHAIN, 0};
    stage_slab(cache, source, false, 0, page, nullptr, nullptr, levels, staged, index);
    out[index] = staged[index];
}
