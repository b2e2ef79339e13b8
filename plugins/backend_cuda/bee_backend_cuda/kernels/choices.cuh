// A choice is one of a row's experts, numbered row * CHOICES + rank. A shared expert comes last.
#pragma once

struct Choice {
    int expert;
    int place;  // Among the choices of that expert.
    float weight;
};
