// Quantised weights times a few rows, on the tensor cores: the kernel of decoding and verifying.
//
// Work    A block makes 16 * TILES outputs for 8 * ROW_TILES rows, and each warp one of their sums.
// ROUTED  The rows are those that chose one expert, as listed by experts.cu. With EXPERTS there
//         is only one row, and each block works out the routing for itself.
// Timing  The first weights are on their way before the kernel waits for its input. Where
//         there are registers to load AHEAD, the next step's set out halfway through this one.

#include "matmul_job.cuh"
#ifdef EXPERTS
#include "routing.cuh"
constexpr bool ROUTES = true;
#else
constexpr bool ROUTES = false;
#endif

constexpr int THREADS = 32 * WARPS;
constexpr int SUM_PITCH = 16 * TILES + 4;  // Keeps a warp's stores on distinct banks.

// The rows and the weights of one block.
struct Share {
    const Part *part;
    int first_row, rows, choice;  // Lane i has the group's choice i.
    int expert = 0, slot = 0, block = blockIdx.y;

    DEVICE Share(const Job &job) {
        if (ROUTED) {
#ifdef EXPERTS
            const Choice own = route_lone_row(job.routing.router, 2 + ROWS);
            expert = own.expert, rows = own.place >= 0, choice = blockIdx.x;
#else
            // Volatile, as it may be read before the kernel waits.
            const volatile int *group = job.routing.router.groups + blockIdx.x * (2 + ROWS);
            expert = group[0], rows = group[1];
            choice = group[2 + min(lane_id(), rows - 1)];  // As few addresses as may be.
#endif
            part = job.parts;
            if (expert == job.routing.experts)
                expert = 0, part += 1 + GATED;
            else
                slot = job.routing.router.slots ? int(job.routing.router.slots[expert]) : expert;
        } else {
            first_row = blockIdx.x * ROWS, rows = min(ROWS, job.rows - first_row);
            part = job.parts + find_part(job, WARP_OUTPUTS, block);
        }
    }

    // For a whole warp. Lanes past the last row repeat it, which costs no extra traffic.
    DEVICE int output_row(int i) const {
        return ROUTED ? __shfl_sync(WARP, choice, min(i, rows - 1)) : first_row + min(i, rows - 1);
    }

    DEVICE int input_row(const Job &job, int i) const {
        return ROUTED ? output_row(i) / job.routing.choices_per_input : output_row(i);
    }
};

// Multiply pieces FROM to TO of a step. `x(r, piece)` is this lane's share of row tile r.
template <int FROM, int TO, class F, class Input>
DEVICE void multiply_pieces(const Step<F> (&weights)[TILES], Input x, Sums &sums) {
    const auto with = [&](auto expand) {
        UNROLL for (int piece = FROM; piece < TO; ++piece)
            multiply_piece(weights, piece, [&](int r) { return x(r, piece); }, expand, sums);
    };
    if constexpr (F::TERNARY && ROW_TILES <= 2) {
        u32 headers = 0;
        UNROLL for (int t = 0; t < TILES; ++t)
            headers |= weights[t].upper.header | weights[t].lower.header;
        const auto quickly = [](const typename F::Row &strip, int piece, Pair *out) {
            F::template expand<true>(strip, piece, nullptr, out);
        };
        if (!__ballot_sync(WARP, !Ternary::is_usual(headers))) return with(quickly);
    }
    with(expand_strip<F>);
}

template <class F>
DEVICE void multiply(const Job &job, const Share &share, Sums &sums) {
    constexpr int BYTES = Step<F>::BYTES, BEFORE_LOAD = AHEAD ? F::PIECES / 2 : F::PIECES;
    const int steps = job.x.pitch / 256 * Step<F>::PER_BLOCK;
    const int first_tile = share.slot * tile_count(share.part->outputs);
    const u8 *tiles[TILES];
    UNROLL for (int tile = 0; tile < TILES; ++tile) {
        const int index = first_tile + (GATED ? share.block : share.block * TILES + tile);
        tiles[tile] = share.part[GATED ? tile : 0].tiles + u64(index) * steps * BYTES;
    }
    Step<F> weights[TILES];
    const auto load = [&](int step) {
        if (step < steps)
            UNROLL for (int t = 0; t < TILES; ++t) weights[t].load(tiles[t] + step * BYTES);
    };
    load(warp_id());

    const u16 *x[ROW_TILES];
    UNROLL for (int r = 0; r < ROW_TILES; ++r)
        x[r] = job.x.row(share.input_row(job, 8 * r + lane_id() / 4)) + lane_id() % 4 * 8;
    if (F::GRID_WORDS > 0) sync_copies();
    await_earlier_kernels();
    if (warp_id() == WARPS - 1) {  // No warp has fewer steps.
        const int row = share.input_row(job, lane_id());
        if (lane_id() < share.rows)
            RowFactors::find(job, lane_id(), row, !ROUTED && blockIdx.y == 0);
    }

    UNROLL_BY(1) for (int step = warp_id(); step < steps; step += WARPS) {
        const auto input = [&](int r, int piece) {
            return x[r] + (step * F::PIECES + piece) * (TILED ? 256 : 32);
        };
        Step<F> arrived[TILES];
        UNROLL for (int t = 0; t < TILES; ++t) arrived[t] = weights[t], arrived[t].settle();
        multiply_pieces<0, BEFORE_LOAD>(arrived, input, sums);
        load(step + WARPS);
        multiply_pieces<BEFORE_LOAD, F::PIECES>(arrived, input, sums);
    }
}

DEVICE void finish(const Job &job, const Share &share, const Sums &sums) {
    auto shared = reinterpret_cast<float (*)[ROWS][SUM_PITCH]>(dynamic_shared());
    UNROLL for (int tile = 0; tile < TILES; ++tile)
        UNROLL for (int r = 0; r < ROW_TILES; ++r)
            UNROLL for (int i = 0; i < 4; ++i)
                shared[warp_id()][8 * r + lane_id() % 4 * 2 + i % 2]
                      [16 * tile + i / 2 * 8 + lane_id() / 4] = sums[tile][r][i];

    // These loads fly while the block waits for its slowest warp.
    const Part part = *share.part;
    const int column = threadIdx.x % WARP_OUTPUTS, output = share.block * WARP_OUTPUTS + column;
    const int at = min(output, part.outputs - 1), bias_at = share.expert * part.outputs + at;
    const bool folds = !GATED && !ROUTED && job.folding.norms;
    const float bias = part.bias ? part.bias[bias_at] : 0.0f;
    const float up_bias = GATED && share.part[1].bias ? share.part[1].bias[bias_at] : 0.0f;
    const float gain = folds ? job.folding.weight[at] : 0.0f;
    const auto residual_of = [&](int i) {
        const bool adds = !GATED && !ROUTED && job.residual && i < share.rows;
        return adds ? job.residual[u64(share.first_row + i) * part.outputs + at] : 0.0f;
    };
    int i = threadIdx.x / WARP_OUTPUTS;
    float residual = residual_of(i);
    __syncthreads();

    const auto total = [&](int at) {
        float sum = 0.0f;
        UNROLL for (int warp = 0; warp < WARPS; ++warp) sum += shared[warp][i][at];
        return sum;
    };
    // The two rows of a warp go on together.
    for (; i - lane_id() / WARP_OUTPUTS < share.rows; i += THREADS / WARP_OUTPUTS) {
        const int row = share.output_row(i);
        const float next_residual = residual_of(i + THREADS / WARP_OUTPUTS);
        float guessed = 0.0f;
        if (i < share.rows && output < part.outputs) {
            const RowFactors factors = RowFactors::of(i);
            const float up_sum = GATED ? total(16 + column) : 0.0f;
            const float value = factors.value(total(column), bias, up_sum, up_bias) + residual;
            part.out.store(row, output, value);
            guessed = value * factors.guess;
            if (folds) Sink{job.folding.out}.store(row, output, Folding::operand(guessed, gain));
        }
        if (folds) job.folding.add<WARP_OUTPUTS>(row, i < share.rows, Folding::square(guessed));
        residual = next_residual;
    }
}

KERNEL void __launch_bounds__(THREADS, RESIDENT) matmul(const __grid_constant__ Job job) {
    start_grid_copies(job);
    if (ROUTED && !job.routing.settled) await_earlier_kernels();
    // Admitting the next kernel only once the groups are written is what settles them for it.
    if (!ROUTES) admit_next_kernel();
    const Share share(job);
    if (ROUTES) admit_next_kernel();
    if (ROUTED && share.rows == 0) return await_copies(), await_earlier_kernels();
    Sums sums = {};
    with_format(*share.part, [&](auto format) { multiply<decltype(format)>(job, share, sums); });
    finish(job, share, sums);
}
