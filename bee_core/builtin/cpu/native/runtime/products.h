// Matrix products, shared among threads by ranges of output rows. The thread that computes a range
// also adds its bias, activation and residual, while the range is still in its cache.
#ifndef BEE_PRODUCTS_H
#define BEE_PRODUCTS_H

#include "plan.h"
#include "weights/weights.h"

typedef struct {
    bee_matrix matrix;  // `kernels` is NULL in a linear that is left out.
    const float *bias;
    size_t stride;  // Of experts that do not follow one another, in bytes. Otherwise 0.
} bee_linear;

// One input, in each of the forms that the matrices which read it have asked for.
enum { BEE_MAX_FORMS = 8 };
typedef struct {
    bee_value x;
    int rows, form_count;
    const bee_weight_kernels *kernels[BEE_MAX_FORMS];
    char *forms[BEE_MAX_FORMS];
} bee_input;

typedef struct {
    bee_linear linear;
    const char *inputs;  // Prepared rows.
} bee_factor;

// out = main + residual. If `activated`, out = activation(gate) * main, or activation(main).
typedef struct {
    bee_factor main, gate;
    int rows;
    bool activated;
    bee_activation activation;
    bee_value out, residual;
    int first_unit;  // Set by `bee_multiply`.
} bee_product;

// Pair a linear with an input, taking room from `shared` unless the input has a form to share.
bee_factor bee_factor_of(bee_linear linear, bee_input *input, bee_arena *shared);

// Fill in every form of an input.
void bee_prepare(const bee_step *step, const bee_input *input);

void bee_multiply(const bee_step *step, bee_product *products, int count);

// Make `local` large enough for a thread's part in a product of up to `rows` rows.
void bee_measure_product(const bee_product *product, int rows, bee_arena *local);

// Matrix `index` of several that follow `first`.
static inline bee_matrix bee_nth_matrix(bee_matrix first, size_t index) {
    first.data = (const char *)first.data + index * first.kernels->packed_bytes(&first);
    return first;
}

#endif
