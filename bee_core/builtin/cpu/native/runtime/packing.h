// Bringing weights into memory, on all threads. Both run inside a session of the pool.
#ifndef BEE_PACKING_H
#define BEE_PACKING_H

#include "products.h"

// Read one byte of each of `count` pages, or with `write` store a zero there. Threads that came to
// a new huge page together would each clear one, and all but one would be thrown away.
void bee_touch(bee_pool *pool, char *first, int count, size_t page_bytes, bool write);

// Pack `count` matrices of one shape that follow each other in `source` and in `first->data`.
// Of a single one, pack rows `begin` to `end`; of several, the matrices from `begin` to `end`.
void bee_pack(bee_pool *pool, const bee_matrix *first, int count, const char *source,
              size_t source_bytes, int begin, int end);

#endif
