// Runs a kernel's threads as fibers, one threadgroup at a time. For x86-64.
//
// Each SIMD group runs alone to the next barrier, and the order of groups and lanes is reversed
// for every other threadgroup, so a missing barrier reads stale data. Threadgroup memory starts
// as NaN. Lanes that part ways at a SIMD call or a barrier, a touched guard page and a trap of
// the sanitiser all end the dispatch with a message.

#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { LANES = 32, MOST_THREADS = 256, STACK_BYTES = 32768 + 192, MOST_SHARED = 32768 };
enum { SUM, MAX, MIN_UINT, SHUFFLE_XOR, MULTIPLY, BARRIER, FINISHED };

typedef void (*kernel_entry)(void *const *buffers, const uint32_t *place, uint32_t index);
typedef union { uint32_t bits; float value; } word;

static struct fiber {
    void *stack_pointer;
    uint64_t stop;  // The operation that it waits at, its line, and its count of matrix calls.
    word given, result;
    float *elements;  // Its two of each of three matrices: left, right, and the sums.
} fibers[MOST_THREADS];
static _Alignas(64) char stacks[MOST_THREADS][STACK_BYTES];

static kernel_entry entry;
static void *const *buffers;
static uint32_t place[3], threads, shared_bytes, matrix_calls;
static uint32_t turn;  // Fibers are numbered in running order.
static bool reversed;
static void *scheduler;
static sigjmp_buf escape;
static const char *fault;
static _Thread_local bool running;
static struct sigaction outer_handlers[NSIG];

__attribute__((naked, noinline)) static void switch_stacks(void **from, void *to) {
    __asm__("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
            "mov %rsp, (%rdi); mov %rsi, %rsp;"
            "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

static _Noreturn void fail(const char *message) {
    fault = message;
    siglongjmp(escape, 1);
}

static void exchange(struct fiber *lanes, int operation, uint32_t argument) {
    word all[LANES];
    for (int i = 0; i < LANES; i++) all[i] = lanes[reversed ? LANES - 1 - i : i].given;
    for (int span = LANES / 2; span && operation != SHUFFLE_XOR; span /= 2) {
        for (int i = 0; i < span; i++) {
            word other = all[i + span];
            if (operation == SUM) all[i].value += other.value;
            if (operation == MAX && !(all[i].value >= other.value)) all[i] = other;
            if (operation == MIN_UINT && other.bits < all[i].bits) all[i] = other;
        }
    }
    for (int i = 0; i < LANES; i++) {  // Reversing the lanes keeps their XOR distances.
        lanes[i].result = operation == SHUFFLE_XOR ? lanes[i ^ argument].given : all[0];
    }
}

// Lanes hold a matrix as on Apple's GPUs: the lane's bits 4, 2 and 1 are its row, and bits 3 and
// 0 are its pair of columns.
static void multiply(struct fiber *lanes) {
    float *held[8][4], left[8][8], right[8][8];
    for (int i = 0; i < LANES; i++) {
        int row = (i >> 2 & 4) | (i >> 1 & 3), pair = (i >> 2 & 2) | (i & 1);
        held[row][pair] = lanes[reversed ? LANES - 1 - i : i].elements;
        memcpy(&left[row][2 * pair], held[row][pair], 8);
        memcpy(&right[row][2 * pair], held[row][pair] + 2, 8);
    }
    for (int row = 0; row < 8; row++) {
        float sums[8];
        for (int pair = 0; pair < 4; pair++) memcpy(sums + 2 * pair, held[row][pair] + 4, 8);
        for (int k = 0; k < 8; k++) {
            for (int c = 0; c < 8; c++) sums[c] += left[row][k] * right[k][c];
        }
        for (int pair = 0; pair < 4; pair++) memcpy(held[row][pair] + 4, sums + 2 * pair, 8);
    }
}

// The last lane of a SIMD group has stopped: finish the operation, and pick who runs next.
static void end_round(int operation, uint32_t argument) {
    struct fiber *lanes = fibers + turn - LANES;
    for (int i = 1; i < LANES; i++) {
        if (lanes[i].stop != lanes[0].stop) fail("the lanes of a SIMD group diverged");
    }
    if (operation < BARRIER) {
        if (operation == MULTIPLY) multiply(lanes);
        else exchange(lanes, operation, argument);
        turn -= LANES;
    } else if (turn == threads) {
        for (uint32_t i = 0; i < threads; i += LANES) {
            if ((uint32_t)(fibers[i].stop ^ lanes->stop)) fail("some threads missed a barrier");
        }
        if (operation == BARRIER) turn = 0;
    }
}

uint32_t emu_simd(int operation, uint32_t bits, uint32_t argument, int line) {
    struct fiber *self = fibers + turn++;
    self->given.bits = bits;
    self->stop = (uint64_t)matrix_calls << 32 | line << 8 | operation;
    matrix_calls = 0;
    if (turn % LANES == 0) end_round(operation, argument);
    switch_stacks(&self->stack_pointer, turn == threads ? scheduler : fibers[turn].stack_pointer);
    return self->result.bits;
}

void emu_barrier(int line) { emu_simd(BARRIER, 0, 0, line); }

void emu_multiply_by_lanes(float *elements, int line) {
    fibers[turn].elements = elements;
    emu_simd(MULTIPLY, 0, 0, line);
}

int emu_matrix_call(void) {
    matrix_calls++;
    return turn % LANES == 0;
}

void emu_declare(void *memory, uint32_t nbytes) {
    if (turn) return;
    memset(memory, 0xff, nbytes);
    if ((shared_bytes += nbytes) > MOST_SHARED) fail("threadgroup memory exceeds 32 KB");
}

static void start_thread(void) {
    entry(buffers, place, reversed ? threads - 1 - turn : turn);
    emu_simd(FINISHED, 0, 0, 0);
}

static void run_threadgroup(void) {
    for (uint32_t i = 0; i < threads; i++) {
        void **top = (void **)(stacks[i] + STACK_BYTES) - 2;
        *top = (void *)start_thread;
        fibers[i].stack_pointer = top - 6;
    }
    turn = shared_bytes = matrix_calls = 0;
    switch_stacks(&scheduler, fibers[0].stack_pointer);
    reversed = !reversed;
}

static void on_signal(int number) {
    if (running) fail(number == SIGILL ? "a misaligned or stray access" : "a buffer overrun");
    sigaction(number, outer_handlers + number, NULL);  // Not ours: it comes again, to its owner.
}

__attribute__((constructor)) static void catch_signals(void) {
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_NODEFER};
    sigaction(SIGSEGV, &action, outer_handlers + SIGSEGV);
    sigaction(SIGILL, &action, outer_handlers + SIGILL);
}

// `sizes` is the grid, then the threads of a threadgroup. Returns NULL, or what went wrong.
const char *emu_dispatch(kernel_entry kernel, void *const *bound, const uint32_t *sizes,
                         bool first_reversed) {
    entry = kernel, buffers = bound, threads = sizes[3], reversed = first_reversed, fault = NULL;
    if (threads % LANES || threads > MOST_THREADS) return "the threadgroup has an unsafe size";
    running = true;
    if (!sigsetjmp(escape, 0)) {
        for (place[2] = 0; place[2] < sizes[2]; place[2]++) {
            for (place[1] = 0; place[1] < sizes[1]; place[1]++) {
                for (place[0] = 0; place[0] < sizes[0]; place[0]++) run_threadgroup();
            }
        }
    }
    running = false;
    return fault;
}
