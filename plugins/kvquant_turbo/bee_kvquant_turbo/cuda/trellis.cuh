// The trellis of ../trellis.py: whole words of path bits decoded by XOR, and a warp's Viterbi.
//
// Given   LEVELS, HIGH_TAPS and LOW_TAPS.
// Search  A lane holds states 8 * lane to 8 * lane + 7. Subsets are linear in the path bits, so
//         a lane permutes the four subset errors once, and then indexes them by constants.
// Error   The reference's path, ties included.

constexpr int RUN = 64, STATES = 256, LEVEL_COUNT = sizeof(LEVELS) / sizeof(int);

DEVICE constexpr u32 parity(u32 bits) {
    bits ^= bits >> 8, bits ^= bits >> 4, bits ^= bits >> 2;
    return (bits ^ bits >> 1) & 1;
}

DEVICE constexpr u32 subset(u32 window) {
    return 2 * parity(window & HIGH_TAPS) + parity(window & LOW_TAPS);
}

// One bit of the subsets of 32 values. Bit 31 of `earlier` is the path bit just before them.
template <u32 TAPS>
DEVICE u32 subset_plane(u32 earlier, u32 path) {
    u32 plane = 0;
    UNROLL for (int back = 0; back <= 8; ++back)
        if (TAPS >> back & 1) plane ^= __funnelshift_l(earlier, path, back);
    return plane;
}

struct Search {
    float costs[2][STATES];
    float errors[RUN][4];
    u8 oldest_bits[RUN][32];

    // Targets, symbols and level indices are those of values `lane` and 32 + `lane`.
    // Returns the start: bit k is the path bit k + 1 before the run.
    DEVICE u32 run(const float *targets, u32 *symbols, u32 *indices) {
        u32 members[2];
        UNROLL for (int half = 0; half < 2; ++half)
            members[half] = measure(targets[half], 32 * half + lane_id());
        u32 state = forward(), windows[2];
        for (int step = RUN - 1; step >= 0; --step) {
            const u32 window = state + STATES * (oldest_bits[step][state / 8] >> state % 8 & 1);
            if (step == lane_id()) windows[0] = window;
            if (step == 32 + lane_id()) windows[1] = window;
            state = window >> 1;
        }
        UNROLL for (int half = 0; half < 2; ++half) {
            const u32 chosen = subset(windows[half]), member = members[half] >> 8 * chosen & 0xff;
            symbols[half] = 2 * member + (windows[half] & 1);
            indices[half] = 4 * member + chosen;
        }
        __syncwarp();
        return state;
    }

    // Each subset's least error at one step. Returns the members that reach it, a byte each.
    DEVICE u32 measure(float target, int step) {
        u32 members = 0;
        UNROLL for (int set = 0; set < 4; ++set) {
            float least = infinity();
            u32 member = 0;
            UNROLL for (int i = 0; i < LEVEL_COUNT / 4; ++i) {
                const float miss = target - LEVELS[4 * i + set];
                if (miss * miss < least) least = miss * miss, member = i;
            }
            errors[step][set] = least;
            members |= member << 8 * set;
        }
        return members;
    }

    // Returns the cheapest last state.
    DEVICE u32 forward() {
        const int lane = lane_id();
        const u32 lane_subset = subset(8 * lane);
        float mine[8] = {};
        for (int step = 0; step < RUN; ++step) {
            float *shared = costs[step % 2];
            write(shared + 8 * lane, make_float4(mine[0], mine[1], mine[2], mine[3]));
            write(shared + 8 * lane + 4, make_float4(mine[4], mine[5], mine[6], mine[7]));
            __syncwarp();
            float error[4], from_zero[4], from_one[4];
            UNROLL for (int i = 0; i < 4; ++i) {
                error[i] = errors[step][i ^ lane_subset];
                from_zero[i] = shared[4 * lane + i],
                from_one[i] = shared[STATES / 2 + 4 * lane + i];
            }
            u32 bits = 0;
            UNROLL for (int i = 0; i < 8; ++i) {
                const float zero = from_zero[i / 2] + error[subset(i)];
                const float one = from_one[i / 2] + error[subset(STATES + i)];
                bits |= u32(one < zero) << i;
                mine[i] = fminf(zero, one);
            }
            oldest_bits[step][lane] = bits;
        }
        __syncwarp();
        float least = mine[0];
        u32 state = 8 * lane;
        UNROLL for (int i = 1; i < 8; ++i)
            if (mine[i] < least) least = mine[i], state = 8 * lane + i;
        return __reduce_min_sync(WARP, least == -warp_max(-least) ? state : u32(STATES - 1));
    }
};
