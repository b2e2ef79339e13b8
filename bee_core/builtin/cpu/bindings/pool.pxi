# The device's threads, and the float kernels that they run.

cdef class Pool:
    cdef bee_pool *pool
    cdef const bee_floats *floats
    cdef int decode_threads, prefill_threads
    cdef readonly int threads
    cdef object guard  # Held while the pool runs, so that no other thread can close it.

    def __init__(self, str isa, int decode_threads, int prefill_threads):
        self.guard = threading.Lock()
        self.floats = bee_floats_named(isa.encode())
        assert self.floats, isa
        self.decode_threads, self.prefill_threads = decode_threads, prefill_threads
        self.threads = max(decode_threads, prefill_threads)
        self.pool = bee_pool_open(self.threads)
        if not self.pool:
            raise ConfigError(f"The system refused {self.threads} threads. Lower --threads.")

    def __dealloc__(self):
        if self.pool:
            bee_pool_close(self.pool)

    def close(self):
        with self.guard:
            if self.pool:
                bee_pool_close(self.pool)
            self.pool = NULL

    cdef bee_pool *opened(self) except NULL:
        if not self.pool:
            raise RuntimeError("The device is closed.")
        return self.pool

    def touch(self, memory, size_t page_bytes, bint write):
        """Make bytes resident. `write` is for memory that is still all zeroes."""
        cdef char *first = <char *>_address(memory.ctypes.data)
        cdef int count = (memory.nbytes + page_bytes - 1) // page_bytes
        with self.guard:
            pool = self.opened()
            with nogil:
                bee_pool_enter(pool, self.threads, NULL, NULL)
                bee_touch(pool, first, count, page_bytes, write)
                bee_pool_leave(pool)

    def pack(self, kernels, shape, source, packed, int begin, int end):
        """Pack rows `begin` to `end` of one matrix, or those of several matrices.

        `shape` is (matrices, rows, columns), and `source` holds that range alone.
        """
        cdef int count = shape[0]
        cdef bee_matrix first = _matrix(kernels, _address(packed.ctypes.data), shape[1], shape[2])
        cdef size_t item_bytes = source.nbytes // (end - begin)
        cdef const char *origin = <char *>_address(source.ctypes.data) - begin * item_bytes
        with self.guard:
            pool = self.opened()
            with nogil:
                bee_pool_enter(pool, self.threads, NULL, NULL)
                bee_pack(pool, &first, count, origin, item_bytes, begin, end)
                bee_pool_leave(pool)
