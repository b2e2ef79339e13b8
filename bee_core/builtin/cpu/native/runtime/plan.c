#include "plan.h"

static void run_all(bee_instruction *plan, int length, const bee_step *whole, bool commit) {
    uint64_t began = bee_nanoseconds();
    for (bee_instruction *next = plan; next < plan + length; next++) {
        bee_step step = *whole;
        step.rows = next->selected ? step.batch->wanted_rows : step.batch->rows;
        void (*run)(const void *, bee_step *) = commit ? next->type->commit : next->type->run;
        if (!run || !step.rows || bee_pool_abandoned(step.pool)) continue;
        run(next->op, &step);
        const uint64_t ended = bee_nanoseconds();
        next->nanoseconds += ended - began;
        began = ended;
    }
}

void bee_plan_run(bee_instruction *plan, int length, const bee_step *step) {
    run_all(plan, length, step, false);
}

void bee_plan_commit(bee_instruction *plan, int length, const bee_step *step) {
    run_all(plan, length, step, true);
}
