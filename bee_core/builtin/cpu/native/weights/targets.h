// Which instruction sets this compiler can build, and how a file switches one on for itself.
#ifndef BEE_WEIGHT_TARGETS_H
#define BEE_WEIGHT_TARGETS_H

#ifdef __x86_64__
#define BEE_HAS_X86 1
#else
#define BEE_HAS_X86 0
#endif

// Before version 16, clang offers the dot product only if the whole build has it, as on a Mac.
#if defined(__aarch64__) &&            \
    (defined(__ARM_FEATURE_DOTPROD) || \
     (defined(__linux__) && (!defined(__clang__) || __clang_major__ >= 16)))
#define BEE_HAS_NEON 1
#else
#define BEE_HAS_NEON 0
#endif

#define PRAGMA(...) _Pragma(#__VA_ARGS__)

#ifdef __clang__
#define BEGIN_TARGET(features) \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#define UNROLLED PRAGMA(clang loop unroll(full))
#define ROLLED PRAGMA(clang loop unroll(disable))
// Templates are also compiled before their loop counts are known, which is no fault.
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#define UNROLLED PRAGMA(GCC unroll 32)
#define ROLLED PRAGMA(GCC unroll 1)
#endif

#ifdef BEE_SIMDE  // Emulated instructions are long: inlined and unrolled, they compile for minutes.
#undef UNROLLED
#define UNROLLED
#define INLINE static __attribute__((noinline, unused))
#else
#define INLINE static inline __attribute__((always_inline))
#endif

#define EACH(i, count) UNROLLED for (int i = 0; i < (count); i++)

// Keeps the compiler from working out early, and then spilling, what depends on a pointer.
#define SETTLE_POINTER(pointer) __asm__ volatile("" : "+r"(pointer))


#endif
