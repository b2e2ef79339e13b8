# Runs plans on batches. The C code trusts every index, so this checks them all first.

cdef int _require(bint condition, str fault) except -1:
    if not condition:
        raise ValueError(f"The CPU backend was given {fault}.")
    return 0


cdef int _check_signals(void *faults) noexcept with gil:
    try:
        PyErr_CheckSignals()
    except BaseException as fault:
        (<list>faults).append(fault)
    return len(<list>faults)


cdef class Executor:
    cdef Pool pool
    cdef Plan plan  # The last batch's.
    cdef bee_step step
    cdef bee_batch batch
    cdef bee_segment *segments
    cdef bint prefill, prompts  # The batch's role, and whether it holds any prompt.
    cdef int slots, most_rows, prefill_rows, draft_rows, wanted_rows
    cdef int32_t[::1] parents, depths, owners, paths  # By row.
    cdef object arenas
    cdef list borrowed

    def __init__(self, Pool pool, limits, shared, local):
        self.pool, self.arenas = pool, (shared, local)
        self.slots, self.wanted_rows = limits.slots, limits.wanted_rows
        self.most_rows = limits.rows
        self.prefill_rows, self.draft_rows = limits.prefill_rows, limits.draft_rows
        self.parents, self.depths, self.owners, self.paths = np.zeros((4, limits.rows), np.int32)
        self.segments = <bee_segment *>calloc(self.slots, sizeof(bee_segment))
        if not self.segments:
            raise MemoryError
        self.batch.segments = self.segments
        self.batch.depths, self.batch.owners = &self.depths[0], &self.owners[0]
        self.step.floats, self.step.batch = pool.floats, &self.batch
        self.step.shared = bee_arena(<char *>_address(shared.ctypes.data), 0)
        self.step.local = <char *>_address(local.ctypes.data)
        self.step.local_bytes = local.nbytes // pool.threads

    def __dealloc__(self):
        free(self.segments)

    def describe(self, Plan plan, batch):
        """Take in the batch that `forward` will run. Returns its number of rows."""
        self.plan, self.borrowed, self.prefill = plan, [], batch.role == "prefill"
        self.batch.rows = self.batch.segment_count = self.batch.wanted_rows = 0
        segments, self.prompts = batch.segments, False
        most = 1 if self.prefill else self.slots
        _require(0 < len(segments) <= most, "too many segments or none")
        for segment in segments:
            self.add_segment(segment)

        cdef int rows = self.batch.rows, row, lowest = 0 if batch.embeddings is None else -1
        self.batch.coordinates = self.borrow(batch.coordinates, 3 * rows)
        if plan.vocabulary:
            tokens = self.batch.tokens = self.borrow(batch.tokens, rows)
            for row in range(rows):
                _require(lowest <= tokens[row] < plan.vocabulary, "a token out of range")
        if plan.selected:
            self.batch.wanted_rows = len(batch.wanted)
            _require(self.batch.wanted_rows <= self.wanted_rows, "too many wanted rows")
            wanted = self.batch.wanted = self.borrow(batch.wanted, self.batch.wanted_rows)
            for row in range(self.batch.wanted_rows):
                _require((wanted[row - 1] if row else -1) < wanted[row] < rows, "a bad wanted row")
        return rows

    def forward(self):
        self.run(False)

    def commit(self, paths):
        cdef int index, depth, row, found = 0
        for index in range(self.batch.segment_count):
            segment = &self.segments[index]
            path = paths.get(segment.slot) if segment.parents else None
            segment.path, segment.path_length = &self.paths[segment.first_row], 0
            if path is None:
                continue
            found += 1
            for depth, row in enumerate(path):
                above = segment.path[depth - 1] if depth else -1
                _require(0 <= row < segment.count and segment.parents[row] == above, "a bad path")
                self.paths[segment.first_row + depth] = row
            segment.path_length = len(path)
        _require(found == len(paths), "a path for a slot without a draft")
        if found:
            self.run(True)
        for index in range(self.batch.segment_count):
            if self.segments[index].path_length:
                self.segments[index].parents = NULL

    cdef run(self, bint commit):
        cdef list faults = self.plan.cache.faults
        cdef int threads = self.pool.prefill_threads if self.prompts else self.pool.decode_threads
        cdef bee_interrupted *poll = NULL
        if self.prompts and threading.current_thread() is threading.main_thread():
            poll = _check_signals  # Python handles signals on no other thread.
        with self.pool.guard:
            self.step.pool = self.pool.opened()
            with nogil:
                bee_pool_enter(self.step.pool, threads, poll, <void *>faults)
                if commit:
                    bee_plan_commit(self.plan.instructions, self.plan.length, &self.step)
                else:
                    bee_plan_run(self.plan.instructions, self.plan.length, &self.step)
                bee_pool_leave(self.step.pool)
        if faults:
            fault = faults[0]
            faults.clear()
            raise fault

    cdef const int32_t *borrow(self, array, Py_ssize_t least) except? NULL:
        cdef const int32_t[::1] numbers = np.ascontiguousarray(array, np.int32).ravel()
        _require(numbers.shape[0] >= least, "an array that is too short")
        self.borrowed.append(numbers)
        return &numbers[0]

    cdef add_segment(self, segment):
        cdef int index = self.batch.segment_count, first = self.batch.rows, row, parent, deepest = 0
        cdef bee_segment *native = &self.segments[index]
        native.slot, native.start, native.count = segment.slot, segment.start, segment.count
        native.first_row, native.parents, native.branches = first, NULL, False
        _require(0 <= native.slot < self.slots, "a slot out of range")
        for row in range(index):
            _require(self.segments[row].slot != native.slot, "a slot twice")
        _require(segment.prompt or not self.prompts, "a reply after a prompt")
        self.prompts = native.prompt = self.prefill or segment.prompt
        most = min(self.prefill_rows if native.prompt else self.draft_rows, self.most_rows - first)
        _require(0 < native.count <= most, "a segment with too many rows or none")

        cdef const int32_t *parents = NULL
        if segment.parents is not None:
            _require(not native.prompt, "drafts in a prompt")
            parents = self.borrow(segment.parents, native.count)
            native.parents = &self.parents[first]
        for row in range(native.count):
            parent = self.parents[first + row] = parents[row] if parents else row - 1
            _require(0 <= parent < row if row else parent == -1, "parents that are not a tree")
            native.branches |= parent != row - 1
            self.depths[first + row] = self.depths[first + parent] + 1 if row else 0
            self.owners[first + row] = index
            deepest = max(deepest, self.depths[first + row])
        cache = &self.plan.cache.whole
        _require(0 <= native.start < cache.context - deepest, "rows beyond the context")
        if cache.paged and cache.program_layers:
            self.add_pages(native, segment, native.start + deepest)
        self.batch.segment_count += 1
        self.batch.rows += native.count

    cdef add_pages(self, bee_segment *native, segment, int last_index):
        cache = &self.plan.cache.whole
        cdef int page, pages = bee_paged(cache, last_index)
        seal = segment.seal
        native.seal_begin, native.seal_end = (seal.start, seal.stop) if seal else (0, 0)
        if seal:
            pages = max(pages, (native.seal_end - 1) // cache.program_layers + 1)
            oldest = bee_paged(cache, native.start - 1) * cache.program_layers
            _require(native.seal_begin >= oldest, "a page to seal that has left the window")
        committed = native.start + (0 if native.parents else native.count)
        _require(pages * BEE_PAGE <= committed, "a page to seal or read that is not committed")
        native.pages = self.borrow(() if segment.pages is None else segment.pages, pages)
        for page in range(pages):
            _require(0 <= native.pages[page] < self.plan.cache.page_count, "a page out of range")
