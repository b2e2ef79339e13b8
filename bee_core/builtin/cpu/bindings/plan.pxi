# One graph as native instructions. A binder (see compiler.py) supplies every address.

_FUNCTIONS = {
    "silu": BEE_SILU, "gelu": BEE_GELU, "gelu_tanh": BEE_GELU_TANH,
    "clamped_swiglu": BEE_CLAMPED_SWIGLU, "add": BEE_ADD, "multiply": BEE_MULTIPLY,
    "minimum": BEE_MINIMUM, "maximum": BEE_MAXIMUM, "soft_cap": BEE_SOFT_CAP,
}


cdef void _run_by_reference(void *context, int rows) noexcept with gil:
    op, binder, faults = <tuple>context
    try:
        inputs = [binder.rows(value, rows).copy() for value in op.inputs]
        binder.rows(op.out, rows)[:] = op.reference(*inputs)
    except BaseException as fault:
        faults.append(fault)


cdef class Plan:
    cdef bee_instruction *instructions
    cdef int length
    cdef Cache cache
    cdef list kept
    cdef readonly object binder
    cdef readonly size_t shared_bytes, local_bytes, vector_bytes
    cdef int vocabulary  # The tokens that its Embed ops know; 0 without any.
    cdef bint selected  # Of the ops being added: so, in the end, whether it has a Select.
    cdef int row_limit

    def __init__(self, Cache cache, binder):
        self.cache, self.binder, self.kept = cache, binder, []

    def __dealloc__(self):
        for index in range(self.length):
            free(self.instructions[index].op)
        free(self.instructions)

    def select(self, bint selected, int row_limit):
        """Say which rows the ops added from now on will see, and how many at most."""
        self.selected, self.row_limit = selected, row_limit

    def profile(self):
        seconds = {}
        for index in range(self.length):
            instruction = self.instructions[index]
            name = instruction.type.name.decode() + (".selected" if instruction.selected else "")
            seconds[name] = seconds.get(name, 0) + instruction.nanoseconds / 1e9
        return seconds

    cdef void *append(self, const bee_op_type *kind, size_t size) except NULL:
        """A new instruction's op, zeroed."""
        cdef void *grown = realloc(self.instructions, (self.length + 1) * sizeof(bee_instruction))
        if not grown:
            raise MemoryError
        self.instructions = <bee_instruction *>grown
        cdef void *op = calloc(1, size)
        if not op:
            raise MemoryError
        self.instructions[self.length] = bee_instruction(kind, op, self.selected, 0)
        self.length += 1
        return op

    cdef measure(self):
        """Make room for the scratch of the last instruction."""
        cdef bee_arena shared = bee_arena(NULL, 0), local = bee_arena(NULL, 0)
        last = self.instructions[self.length - 1]
        last.type.measure(last.op, max(self.row_limit, 1), &shared, &local)
        self.shared_bytes = max(self.shared_bytes, shared.used)
        self.local_bytes = max(self.local_bytes, local.used)

    cdef bee_value value(self, value) except *:
        if value is None:
            return bee_value(NULL, 0)
        return bee_value(<float *>_address(self.binder.value(value)), value.width)

    cdef const float *vector(self, weight, bint transposed=False) except? NULL:
        self.vector_bytes += 4 * weight.rows * weight.columns if weight else 0
        return <float *>_address(self.binder.vector(weight, transposed))

    cdef bee_matrix matrix(self, weight, use=ops.Linear) except *:
        if weight is None:
            return bee_matrix(NULL, NULL, 0, 0)
        kernels, address, rows = self.binder.matrix(weight, use)
        return _matrix(kernels, _address(address), rows, weight.columns)

    cdef bee_linear linear(self, linear, use=ops.Linear) except *:
        if linear is None:
            return bee_linear(self.matrix(None), NULL, 0)
        stride = self.binder.stride(linear.weight, use)
        return bee_linear(self.matrix(linear.weight, use), self.vector(linear.bias), stride)

    cdef bee_mlp mlp(self, mlp, use=ops.Linear) except *:
        return bee_mlp(
            gate=self.linear(mlp.gate, use),
            up=self.linear(mlp.up, use),
            down=self.linear(mlp.down, use),
            activation=_FUNCTIONS[mlp.activation],
        )

    def add_embed(self, op):
        native = <bee_embed *>self.append(&bee_embed_type, sizeof(bee_embed))
        native.table, native.out = self.matrix(op.table, ops.Embed), self.value(op.out)
        native.placeholder = -1 if op.placeholder is None else op.placeholder
        self.vocabulary = min(self.vocabulary or op.table.rows, op.table.rows)

    def add_norm(self, op):
        native = <bee_norm *>self.append(&bee_norm_type, sizeof(bee_norm))
        native.x, native.out = self.value(op.x), self.value(op.out)
        native.weight, native.bias = self.vector(op.weight), self.vector(op.bias)
        native.epsilon, native.centred = op.epsilon, op.centred
        native.residual = self.value(op.residual)

    def add_elementwise(self, op):
        native = <bee_elementwise *>self.append(&bee_elementwise_type, sizeof(bee_elementwise))
        native.x, native.out = self.value(op.x), self.value(op.out)
        native.function = _FUNCTIONS[op.function]
        if isinstance(op.y, ops.Value):
            native.y = self.value(op.y)
        else:
            self.vector_bytes += 4 * op.x.width
            native.y = bee_value(<float *>_address(self.binder.row(op.y, op.x.width)), 0)

    def add_convolve(self, op):
        native = <bee_convolve *>self.append(&bee_convolve_type, sizeof(bee_convolve))
        native.x, native.dynamic = self.value(op.x), self.value(op.dynamic)
        native.residual, native.out = self.value(op.residual), self.value(op.out)
        native.base, native.taps, native.size = self.vector(op.base), op.base.rows, op.size

    def add_hadamard(self, op):
        native = <bee_hadamard *>self.append(&bee_hadamard_type, sizeof(bee_hadamard))
        native.x, native.out, native.size = self.value(op.x), self.value(op.out), op.size
        native.signs_before = <float *>_address(self.binder.array(op.signs_before))
        native.signs_after = <float *>_address(self.binder.array(op.signs_after * op.size**-0.5))
        self.vector_bytes += 8 * op.x.width
        if op.order is not None:
            native.order = <int32_t *>_address(self.binder.array(op.order, np.int32))

    def add_copy(self, x, out, int source=0, int target=0):
        """As many columns as the narrower has, from and to the given ones."""
        native = <bee_copy *>self.append(&bee_copy_type, sizeof(bee_copy))
        native.x, native.out = self.value(x), self.value(out)
        native.columns = min(x.width, out.width)
        if native.out.data:
            native.x.data += source
            native.out.data += target

    def add_compact(self, x):
        native = <bee_compact *>self.append(&bee_compact_type, sizeof(bee_compact))
        native.x = self.value(x)

    def add_angles(self, rope, out):
        native = <bee_angles *>self.append(&bee_angles_type, sizeof(bee_angles))
        native.frequencies = <float *>_address(self.binder.array(rope.frequencies))
        native.axes = <uint8_t *>_address(self.binder.array(rope.axes, np.uint8))
        native.magnitude, native.out = rope.magnitude, self.value(out)

    def add_custom(self, op):
        cdef size_t size = sizeof(bee_custom) + len(op.inputs) * sizeof(bee_value)
        native = <bee_custom *>self.append(&bee_custom_type, size)
        inputs = <bee_value *>(native + 1)
        for index in range(len(op.inputs)):
            inputs[index] = self.value(op.inputs[index])
        native.inputs, native.input_count, native.out = inputs, len(op.inputs), self.value(op.out)
        native.kernel = _function(op.kernels.get("cpu"), codec_abi.CUSTOM_OP)
        context = op, self.binder, self.cache.faults
        self.kept.append(context)
        native.reference, native.context = _run_by_reference, <void *>context

    def add_matmul(self, op):
        native = <bee_matmul *>self.append(&bee_matmul_type, sizeof(bee_matmul))
        native.x, native.residual = self.value(op.x), self.value(op.residual)
        native.count = len(op.linears)
        for index in range(native.count):
            native.linears[index] = self.linear(op.linears[index])
            native.outs[index] = self.value(op.out[index])
        self.measure()

    def add_feed_forward(self, op):
        native = <bee_feed_forward *>self.append(&bee_feed_forward_type, sizeof(bee_feed_forward))
        native.x, native.residual = self.value(op.x), self.value(op.residual)
        native.mlp, native.out = self.mlp(op.mlp), self.value(op.out)
        self.measure()

    def add_experts(self, op):
        native = <bee_experts *>self.append(&bee_experts_type, sizeof(bee_experts))
        native.x, native.residual = self.value(op.x), self.value(op.residual)
        if isinstance(op.router, ops.Value):
            native.logits = self.value(op.router)
        else:
            native.router.matrix = self.matrix(op.router)
        native.top_k, native.slots = op.top_k, <const float *><size_t>self.binder.in_place(op.slots)
        native.experts, native.out = self.mlp(op.experts, ops.Experts), self.value(op.out)
        native.router_x, native.router.bias = self.value(op.router_x), self.vector(op.router_bias)
        native.sigmoid, native.selection_bias = op.sigmoid, self.vector(op.selection_bias)
        native.expert_scales = self.vector(op.expert_scales)
        native.streamed = self.binder.streamed(op.experts.up.weight)
        if op.shared:
            native.shared = self.mlp(op.shared)
            native.shared_gate.matrix = self.matrix(op.shared_gate)
        self.measure()

    def add_attention(self, op, angles):
        native = <bee_attention *>self.append(&bee_attention_type, sizeof(bee_attention))
        group, native.layer = self.binder.locate(op.layer)
        native.cache, native.program_layer = &self.cache.groups[<int>group], op.layer
        native.store = not isinstance(op, ops.Attention) or op.store
        if native.store:
            native.k, native.v = self.value(op.k), self.value(op.v)
        if op.value_norm:
            native.value_norm = <float *>_address(self.binder.row(1, op.head_dim))
        native.angles, native.causal = self.value(angles), True
        native.adjacent = op.rope is not None and op.rope.adjacent
        native.key_norm, native.epsilon = self.vector(op.key_norm), op.epsilon
        for_keys, for_queries = self.binder.key_scales(op.layer)
        native.key_scales = <float *>_address(for_keys)
        native.query_scales = <float *>_address(for_queries)
        if isinstance(op, ops.Attention):
            native.q, native.out = self.value(op.q), self.value(op.out)
            native.query_norm, native.scale = self.vector(op.query_norm), op.scale
            native.group, native.window = op.heads // op.kv_heads, op.window or 0
            native.causal, native.gated = op.causal, op.gated
            native.sink_logits = self.vector(op.sink_logits)
            if op.position_scale:
                native.scale_strength = op.position_scale.strength
                native.scale_interval = op.position_scale.interval
        self.measure()

    def add_delta_rule(self, op):
        native = <bee_delta_rule *>self.append(&bee_delta_rule_type, sizeof(bee_delta_rule))
        native.qkv, native.z, native.out = self.value(op.qkv), self.value(op.z), self.value(op.out)
        native.beta, native.alpha = self.value(op.beta), self.value(op.alpha)
        native.key_heads, native.value_heads = op.key_heads, op.value_heads
        native.key_dim, native.value_dim = op.key_dim, op.value_dim
        native.convolution, native.taps = self.vector(op.convolution, True), op.convolution.columns
        native.decay, native.alpha_bias = self.vector(op.decay), self.vector(op.alpha_bias)
        native.norm, native.epsilon = self.vector(op.norm), op.epsilon
        state, native.slot_floats, journal = self.binder.recurrent(op.layer)
        native.state, native.journal = <float *>_address(state), <float *>_address(journal)
        self.measure()
