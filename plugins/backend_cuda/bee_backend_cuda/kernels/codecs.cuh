// The two codec fragments, each in a namespace of its own. docs/cuda.md describes a fragment.
#pragma once

#include "cache.cuh"
#include "codes.cuh"

namespace keys {
#include "key_fragment.cuh"
}

namespace values {
#include "value_fragment.cuh"
}
