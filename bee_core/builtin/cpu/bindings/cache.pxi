# The KV cache's description, with kernels that call a codec's NumPy reference where it has none.
# Nothing can be raised through C, so a callback leaves its exception in a list of faults.

cdef void _encode_by_reference(
    const void *context, int head_dim, const uint16_t *halves, int skip, uint8_t *page
) noexcept with gil:
    codec, faults = <tuple>context
    try:
        values = np.frombuffer((<const char *>halves)[: BEE_PAGE * head_dim * 2], np.float16)
        encoded = codec.encode(values.reshape(BEE_PAGE, head_dim).astype(np.float32), skip)
        np.asarray(<uint8_t[: codec.nbytes]>page)[:] = encoded
    except BaseException as fault:
        faults.append(fault)


cdef void _decode_by_reference(
    const void *context, int head_dim, const uint8_t *page, float *values
) noexcept with gil:
    codec, faults = <tuple>context
    try:
        encoded = np.array(<uint8_t[: codec.nbytes]><uint8_t *>page)
        np.asarray(<float[:BEE_PAGE, :head_dim]>values)[:] = codec.decode(encoded)
    except BaseException as fault:
        faults.append(fault)


cdef class Cache:
    cdef bee_cache whole  # What the groups have in common.
    cdef bee_cache *groups
    cdef int page_count
    cdef list faults, kept

    def __init__(self, shape, memory, codecs):
        described, limits = shape.program.cache, shape.program.limits
        self.faults, self.kept = [], [memory, codecs]
        self.whole.slots, self.whole.context = limits.slots, limits.context
        self.whole.program_layers = len(shape.program.cache_layers())
        self.whole.paged = isinstance(described, PagedCache)
        if self.whole.paged:
            self.whole.tail, self.page_count = min(described.tail, limits.context), described.pages
        else:
            self.whole.recent = min(described.tokens, limits.context)
        self.groups = <bee_cache *>calloc(len(shape.groups) + 1, sizeof(bee_cache))
        if not self.groups:
            raise MemoryError
        for index, group in enumerate(shape.groups):
            own = memory.groups[index] if memory else None
            self.describe_group(&self.groups[<int>index], group, own, codecs[index])

    def __dealloc__(self):
        free(self.groups)

    cdef describe_group(self, bee_cache *native, shape, memory, codecs):
        layout = shape.layout
        native[0] = self.whole
        native.layers, native.window_layers = len(layout.layers), shape.window_layers
        native.heads, native.head_dim, native.ring = layout.kv_heads, layout.head_dim, layout.ring
        native.blocks, native.in_chunks = shape.blocks, shape.in_chunks
        if memory:
            native.pages = <uint8_t *>_address(memory.pages.ctypes.data)
            native.windows = <uint16_t *>_address(memory.windows.ctypes.data)
            native.sinks = <uint16_t *>_address(memory.sinks.ctypes.data)
        for side, codec in enumerate(codecs):
            self.describe_codec(&native.codecs[<int>side], codec)

    cdef describe_codec(self, bee_codec *native, codec):
        native.page_bytes = codec.nbytes
        if codec.signs is not None:
            native.basis_size = codec.signs.shape[1]
            native.signs_before = <float *>_address(codec.signs.ctypes.data)
            native.signs_after = native.signs_before + native.basis_size
        kernels = codec.kernels
        if kernels is None:
            context = codec, self.faults
            self.kept.append(context)
            native.context = <void *>context
            native.encode = <void *>_encode_by_reference
            native.decode = <void *>_decode_by_reference
        elif isinstance(kernels, codec_abi.PageKernels):
            if kernels.context is not None:
                native.context = _address(np.frombuffer(kernels.context, np.uint8).ctypes.data)
            native.encode = _function(kernels.encode, codec_abi.ENCODE)
            native.decode = _function(kernels.decode, codec_abi.DECODE)
            native.prepare = _function(kernels.prepare, codec_abi.PREPARE)
            native.score = _function(kernels.score, codec_abi.SCORE)
            native.accumulate = _function(kernels.accumulate, codec_abi.ACCUMULATE)
            native.query_bytes = kernels.query_bytes
