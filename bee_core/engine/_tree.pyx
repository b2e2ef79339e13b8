"""The token tree of one step: every strategy's proposal, merged below the anchor."""

import numpy as np


cdef class TokenTree:
    """Node 0 is the anchor. A parent comes before its children, and no two siblings are equal."""

    cdef int[:, ::1] _nodes  # Rows: token, parent, depth, source.
    cdef object _array
    cdef readonly int size
    cdef readonly int depth

    def __init__(self, int anchor, int capacity):
        self._array = np.empty((4, max(capacity, 1)), np.int32)
        self._nodes = self._array
        self._append(anchor, -1, 0, -1)

    @property
    def tokens(self):
        return self._array[0, : self.size]

    @property
    def parents(self):
        return self._array[1, : self.size]

    def coordinates(self, int position):
        """Each node's RoPE coordinates, given the anchor's position."""
        result = np.empty((self.size, 3), np.int32)
        cdef int[:, ::1] rows = result
        cdef int node
        for node in range(self.size):
            rows[node, 0] = rows[node, 1] = rows[node, 2] = position + self._nodes[2, node]
        return result

    def source(self, int node):
        """The number that `merge` was given with the proposal that added this node."""
        return self._nodes[3, node]

    cpdef int child(self, int node, int token) noexcept:
        """The child of `node` that holds `token`, or -1."""
        cdef int other
        for other in range(node + 1, self.size):
            if self._nodes[1, other] == node and self._nodes[0, other] == token:
                return other
        return -1

    def merge(self, tokens, parents, int source, int max_depth, int vocabulary_size):
        """Add a proposal's nodes, as far as depth and capacity allow.

        A token outside the vocabulary can never be accepted, so it is left out with its subtree.
        """
        cdef Py_ssize_t index, above
        cdef int parent, node
        cdef long long token
        cdef list placed = []
        if parents is not None and len(parents) != len(tokens):
            raise ValueError("a proposal needs one parent for each token")
        for index in range(len(tokens)):
            above = index - 1 if parents is None else parents[index]
            if not -1 <= above < index:
                raise ValueError("a proposal's parents must come before their children")
            token = tokens[index]
            parent = 0 if above < 0 else placed[above]
            node = -1
            if parent >= 0 and 0 <= token < vocabulary_size and self._nodes[2, parent] < max_depth:
                node = self.child(parent, token)
                if node < 0 and self.size < self._nodes.shape[1]:
                    node = self._append(token, parent, self._nodes[2, parent] + 1, source)
            placed.append(node)

    cdef int _append(self, int token, int parent, int depth, int source) noexcept:
        self._nodes[0, self.size] = token
        self._nodes[1, self.size] = parent
        self._nodes[2, self.size] = depth
        self._nodes[3, self.size] = source
        self.depth = max(self.depth, depth)
        self.size += 1
        return self.size - 1
