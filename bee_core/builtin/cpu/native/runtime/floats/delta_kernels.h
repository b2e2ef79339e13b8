// The delta rule on one strip of state. A state's columns never meet, so a strip stays in the
// nearest cache for a whole run of tokens. floats.h says what each kernel computes.

enum { STRIP_VECTORS = BEE_STRIP / LANES };

static void recall(const float *state, const float *key, const float *query, int key_dim,
                   float *by_key, float *by_query) {
    vec key_sums[STRIP_VECTORS], query_sums[STRIP_VECTORS];
    UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) key_sums[v] = query_sums[v] = splat(0);
    for (int row = 0; row < key_dim; row++, state += BEE_STRIP) {
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
            const vec cell = load(state + v * LANES);
            key_sums[v] = fused(cell, splat(key[row]), key_sums[v]);
            query_sums[v] = fused(cell, splat(query[row]), query_sums[v]);
        }
    }
    UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
        store(by_key + v * LANES, key_sums[v]);
        store(by_query + v * LANES, query_sums[v]);
    }
}

static void remember(const float *state, float decay, const float *key, const float *change,
                     int key_dim, float *out) {
    vec changes[STRIP_VECTORS];
    UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) changes[v] = load(change + v * LANES);
    for (int row = 0; row < key_dim; row++, state += BEE_STRIP, out += BEE_STRIP) {
        const vec factor = splat(key[row]);
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
            const vec faded = load(state + v * LANES) * splat(decay);
            store(out + v * LANES, fused(factor, changes[v], faded));
        }
    }
}
