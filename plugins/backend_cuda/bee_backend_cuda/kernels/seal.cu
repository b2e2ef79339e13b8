// Encode pages from the window. A warp encodes one token of one head, by the codec's fragment; or,
// if that has `encode_page`, the first of a page's blocks encodes all of it.

#include "codecs.cuh"

constexpr int WARPS = 8, PARTS = PAGE_TOKENS / WARPS;
constexpr float OUTLIER_ENERGY = 16.0f;

// As bee_core.page_parts.page_mean: without the first `skip` tokens, and without huge ones.
DEVICE void page_mean(const u16 *tokens, int skip, u16 *mean) {
    __shared__ float energies[PAGE_TOKENS], limit;
    UNROLL for (int turn = 0; turn < PARTS; ++turn) {
        const int token = turn * WARPS + warp_id();
        float energy = 0.0f;
        UNROLL for (int channel = 0; channel < HEAD_DIM; channel += 32) {
            const float value = channel + lane_id() < HEAD_DIM
                                    ? from_half(tokens[token * HEAD_DIM + channel + lane_id()])
                                    : 0.0f;
            energy = fmaf(value, value, energy);
        }
        energy = warp_sum(energy);
        if (lane_id() == 0) energies[token] = energy;
    }
    __syncthreads();
    if (const int token = threadIdx.x; token >= skip && token < PAGE_TOKENS) {
        int rank = 0;
        for (int other = skip; other < PAGE_TOKENS; ++other)
            rank += energies[other] < energies[token] ||
                    (energies[other] == energies[token] && other < token);
        if (rank == (PAGE_TOKENS - skip - 1) / 2) limit = OUTLIER_ENERGY * energies[token];
    }
    __syncthreads();
    for (int channel = threadIdx.x; channel < HEAD_DIM; channel += 32 * WARPS) {
        float sum = 0.0f, count = 0.0f;
        UNROLL_BY(16) for (int token = skip; token < PAGE_TOKENS; ++token) {
            const float value = from_half(tokens[token * HEAD_DIM + channel]);
            if (energies[token] <= limit) sum += value, count += 1.0f;
        }
        mean[channel] = to_half(sum / count);
    }
    __syncthreads();
}

template <class Codec>
DEVICE auto encode_part(const u16 *tokens, int skip, u8 *page, u8 *)
    -> decltype(Codec::encode_page(tokens, skip, page)) {
    if (blockIdx.x % PARTS == 0) Codec::encode_page(tokens, skip, page);
}

template <class Codec, class = decltype(&Codec::encode)>
DEVICE void encode_part(const u16 *tokens, int skip, u8 *page, u8 *scratch) {
    __shared__ u16 mean[HEAD_DIM];
    if (!Codec::PLAIN) page_mean(tokens, skip, mean);
    const int token = blockIdx.x % PARTS * WARPS + warp_id();
    u8 *strip = page + Codec::HEADER_BYTES + token / STRIP_TOKENS * Codec::STRIP_BYTES;
    Codec::encode(tokens, mean, skip, token, page, strip, scratch);
}

// Blocks: the parts of each head and side in x, the seals in y, the layers in z.
KERNEL void __launch_bounds__(32 * WARPS)
    seal(const Seal *seals, Window window, Pages pages, int first_layer) {
    constexpr int KEY_SCRATCH = keys::Codec::SCRATCH_BYTES,
                  VALUE_SCRATCH = values::Codec::SCRATCH_BYTES;
    constexpr int SCRATCH =
        (KEY_SCRATCH > VALUE_SCRATCH ? KEY_SCRATCH : VALUE_SCRATCH) / 16 * 16 + 16;
    __shared__ __align__(16) u8 scratch[WARPS][SCRATCH];
    begin_kernel();
    const Seal job = seals[blockIdx.y];
    const int layer = first_layer + blockIdx.z;
    if (layer < job.first_layer || layer >= job.stop_layer) return;
    const int head = blockIdx.x / PARTS % KV_HEADS, side = blockIdx.x / PARTS / KV_HEADS;
    const u16 *tokens = window.head(job.slot, layer, side, head) +
                        u64(job.page * PAGE_TOKENS % window.ring) * HEAD_DIM;
    const int skip = job.page == 0 ? SINK_TOKENS : 0;
    u8 *page = pages.page(layer, job.id, side, head);
    if (side == KEYS)
        encode_part<keys::Codec>(tokens, skip, page, scratch[warp_id()]);
    else
        encode_part<values::Codec>(tokens, skip, page, scratch[warp_id()]);
}
