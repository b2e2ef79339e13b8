// A choice is one of a row's experts, numbered row * CHOICES + rank. A shared expert comes last.
#pragma once

struct Choice {
    int expert;
    int place;  // Among the choices of that expert; -1 if it is not on the card.
    float weight;
};

struct Router {
    const float *logits;
    const float *selection_bias, *scales;
    const float *slots;  // Where each expert's matrices are, if not at its number; -1 for nowhere.
    const float *shared_gate;
    Choice *choices;
    int *groups;  // Each is an expert, a count, and room for a fixed number of its choices.
};
