// What an instruction set's file needs before it defines its vocabulary. See kernels.h.
#ifndef BEE_VOCABULARY_H
#define BEE_VOCABULARY_H

#include <math.h>
#include <string.h>

#include "floats.h"
#include "weights/targets.h"

#endif
