// CUDA's threads on one x86-64 core: each is a fibre, and blocks run one after another.
//
// The lanes of a warp take turns, each running until it needs the others. Warps take turns between
// barriers. A lane that waits for a warp-mate that never comes ends the launch with a fault.
#pragma once

#include <cstddef>
#include <cstring>
#include <tuple>

struct Index {
    unsigned x, y, z;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

extern "C" void switch_fibre(void **from, void *to);
asm(".text\n.hidden switch_fibre\nswitch_fibre:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

namespace emulator {

enum State { READY, WITH_WARP, WITH_BLOCK, DONE };
enum Fault { NONE, WRONG_PARAMETERS, DIVERGED };
constexpr int MOST_THREADS = 1024, STACK_BYTES = 32768;

struct Fibre {
    void *stack;
    State state;
    int exchanges;
};

static Fibre fibres[MOST_THREADS];
static void *scheduler;
static void (*body)();
alignas(16) static char stacks[MOST_THREADS][STACK_BYTES];
alignas(16) static unsigned char shared[100 * 1024];

static void pause(State state) {
    fibres[threadIdx.x].state = state;
    switch_fibre(&fibres[threadIdx.x].stack, scheduler);
}

// Every lane's `value`, by lane.
template <class T>
static const T *exchange(const T &value) {
    alignas(16) static char slots[2][32 * sizeof(T)];
    T *all = reinterpret_cast<T *>(slots[fibres[threadIdx.x].exchanges++ % 2]);
    all[threadIdx.x % 32] = value;
    pause(WITH_WARP);
    return all;
}

static Fault run_warp(unsigned first) {
    for (;;) {
        int waiting = 0;
        for (threadIdx.x = first; threadIdx.x < first + 32; ++threadIdx.x) {
            Fibre &fibre = fibres[threadIdx.x];
            if (fibre.state != DONE) switch_fibre(&scheduler, fibre.stack);
            waiting += fibre.state == WITH_WARP;
        }
        if (waiting < 32) return waiting ? DIVERGED : NONE;
    }
}

static Fault run_block(int shared_bytes) {
    memset(shared, 0xff, shared_bytes);  // NaN, so that reading it first shows.
    for (unsigned thread = 0; thread < blockDim.x; ++thread) {
        void **top = reinterpret_cast<void **>(stacks[thread] + STACK_BYTES - thread % 64 * 64) - 2;
        *top = reinterpret_cast<void *>(+[] { body(), pause(DONE); });
        fibres[thread] = {top - 6, READY, 0};
    }
    for (bool busy = true; busy;) {
        busy = false;
        for (unsigned first = 0; first < blockDim.x; first += 32)
            if (Fault fault = run_warp(first)) return fault;
        for (unsigned thread = 0; thread < blockDim.x; ++thread)
            busy |= fibres[thread].state != DONE;
    }
    return NONE;
}

// `sizes` holds the grid, the threads, the shared bytes and the bytes of the parameters.
template <auto KERNEL, class... Parameters>
static int launch(void (*)(Parameters...), const unsigned *sizes, const char *packed) {
    static std::tuple<Parameters...> values;
    size_t at = 0;
    const auto unpack = [&](auto &value) {
        at += -at % alignof(decltype(value));
        memcpy(&value, packed + at, sizeof value);
        at += sizeof value;
    };
    std::apply([&](auto &...each) { (unpack(each), ...); }, values);
    if (at != sizes[5]) return WRONG_PARAMETERS;
    body = [] { std::apply(KERNEL, values); };
    gridDim = {sizes[0], sizes[1], sizes[2]}, blockDim = {sizes[3], 1, 1};
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
                if (Fault fault = run_block(sizes[4])) return fault;
    return NONE;
}

}  // namespace emulator

#define EXPORT(kernel)                                                          \
    extern "C" int launch_##kernel(const unsigned *sizes, const char *packed) { \
        return emulator::launch<kernel>(kernel, sizes, packed);                 \
    }
