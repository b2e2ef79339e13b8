# The tokens that may still come next. No filter sorts them, so each costs a few passes at most.

class Undecided(Exception):
    """The answer depends on tokens beyond the shortlist."""


class NoToken(Exception):
    """No candidate has a finite logit, or one is infinitely likely."""


cdef struct Cut:
    # What it keeps: the keys above `key`, and the first `ties` that equal it.
    float key
    int ties
    int count


cdef class Candidates:
    """Loaded from a whole row, or from a shortlist: the largest logits of one.

    On a shortlist, each method does exactly what it would on the row, or raises `Undecided`.
    A few candidates stand in descending order, ties to the lower id; more, in the order of ids.
    One object serves all requests in turn, so that no setting takes memory of its own.
    """

    cdef readonly int size
    cdef int width
    cdef const int *ids  # Into `every` or `kept`.
    cdef int[::1] every, kept, counts, pending
    cdef float[::1] logits, spread
    cdef double[::1] weights
    cdef double temperature  # The logits are still to be divided by it.
    cdef float top  # The largest logit; NaN until it is needed.
    cdef bint complete  # If not, unlisted tokens remain, with logits of at most `unlisted`.
    cdef float unlisted
    # The row's log-sum-exp. It is NaN unless top-p is the first to change the candidates.
    cdef double log_total

    def __init__(self, int width):
        self.width = width
        self.every = np.arange(width, dtype=np.int32)
        self.kept, self.counts, self.pending = np.zeros((3, width), np.int32)
        self.logits, self.spread = np.zeros((2, width), np.float32)
        self.weights = np.zeros(width)

    def load_row(self, const float[::1] row, double log_total, const uint32_t[::1] mask):
        """Every token that `mask` allows."""
        if row.shape[0] != self.width:
            raise ValueError(f"a row of {row.shape[0]} logits, not {self.width}")
        self.temperature, self.top, self.complete = 1, NAN, True
        self.log_total = log_total
        if mask is None:
            memcpy(&self.logits[0], &row[0], 4 * self.width)
            self.ids, self.size = &self.every[0], self.width
            return
        cdef int word, token, size = 0
        cdef uint32_t bits
        for word in range(min(mask.shape[0], (self.width + 31) // 32)):
            bits = mask[word]
            if bits == 0xFFFFFFFFU and 32 * word + 32 <= self.width:
                memcpy(&self.logits[size], &row[32 * word], 4 * 32)
                memcpy(&self.kept[size], &self.every[32 * word], 4 * 32)
                size += 32
            elif bits:
                for token in range(32 * word, min(32 * word + 32, self.width)):
                    self.kept[size], self.logits[size] = token, row[token]
                    size += (bits >> (token & 31)) & 1
        self.ids, self.size = &self.kept[0], size

    def load_shortlist(
        self, const int[:] ids, const float[:] logits, double log_total, const uint32_t[::1] mask
    ):
        cdef int index, token, word, size = 0, count = min(ids.shape[0], self.width)
        for index in range(count):
            token = ids[index]
            if not 0 <= token < self.width:  # A device may rank a row of NaN so.
                raise Undecided
            word = token // 32
            if mask is None or (word < mask.shape[0] and (mask[word] >> (token & 31)) & 1):
                self.kept[size], self.logits[size] = token, logits[index]
                size += 1
        self.ids, self.size, self.temperature, self.top = &self.kept[0], size, 1, NAN
        self.complete, self.unlisted = count == self.width, logits[count - 1]
        self.log_total = log_total

    def tokens(self):
        return np.array(<const int[: self.size]>self.ids) if self.size else np.empty(0, np.int32)

    def values(self):
        """The logits, before any temperature."""
        return np.asarray(self.logits[: self.size])

    def add(self, const int[::1] tokens, const float[::1] amounts):
        cdef Py_ssize_t index
        cdef float *row = self.open_row()
        for index in range(tokens.shape[0]):
            if amounts[index] > 0:
                self.need_all()
            if 0 <= tokens[index] < self.width:
                row[tokens[index]] += amounts[index]
        self.close_row(row)

    def subtract_largest(
        self, const int[::1] tokens, const int[::1] ranks, const float[::1] amounts
    ):
        """Lower each token once, by `amounts[rank]` for the highest rank that it has."""
        cdef Py_ssize_t index
        cdef int token
        cdef float *row = self.open_row()
        for index in range(tokens.shape[0]):
            if 0 <= tokens[index] < self.width:
                self.counts[tokens[index]] = max(self.counts[tokens[index]], ranks[index] + 1)
        for index in range(tokens.shape[0]):
            token = tokens[index]
            if 0 <= token < self.width and self.counts[token]:
                row[token] -= amounts[self.counts[token] - 1]
                self.counts[token] = 0
        self.close_row(row)

    def penalise(self, const int[::1] recent, float repeat, float frequency, float presence):
        """Apply the three penalties, once for each distinct token in `recent`."""
        if repeat < 1 or frequency < 0 or presence < 0:
            self.need_all()
        cdef Py_ssize_t index
        cdef int token
        cdef float *row = self.open_row()
        for index in range(recent.shape[0]):
            if 0 <= recent[index] < self.width:
                self.counts[recent[index]] += 1
        for index in range(recent.shape[0]):
            token = recent[index]
            if 0 <= token < self.width and self.counts[token]:
                row[token] = row[token] * repeat if row[token] <= 0 else row[token] / repeat
                row[token] -= self.counts[token] * frequency + presence
                self.counts[token] = 0
        self.close_row(row)

    def divide(self, double temperature):
        self.need_all()
        self.temperature = max(self.temperature * temperature, 1e-30)

    cpdef keep_best(self, Py_ssize_t count):
        """Top-k."""
        cdef int index
        cdef int positions[FEW]
        cdef float values[FEW]
        self.largest()
        if count > self.size:
            self.need_all()
        count = min(count, self.size)
        if count <= FEW:
            _select(&self.logits[0], self.size, count, positions, values)
            for index in range(count):
                positions[index] = self.ids[positions[index]]
            memcpy(&self.kept[0], positions, 4 * count)
            memcpy(&self.logits[0], values, 4 * count)
            self.ids, self.size = &self.kept[0], count
        elif count < self.size:
            self.keep_from(self.floor_for(count))
            self.apply(self.cut(&self.logits[0], NULL, count), &self.logits[0], True)
        self.complete = True

    def keep_likely(self, double top_p, double min_p, Py_ssize_t min_keep):
        """Top-p, then min-p. Each keeps the best, so a floor for both comes before the search."""
        cdef double share = min_p, total = 0
        if top_p < 1:
            total = self.total()
            # Tokens below this share of the best's weight hold less than 1 - top_p together.
            share = max(share, (1 - top_p) * total / self.width)
        cdef float floor = self.floor_at(share)
        cdef bint settled = self.complete or floor > self.unlisted
        if min_keep and bee_count_from(&self.logits[0], self.size, floor) <= min_keep:
            if not settled:
                raise Undecided
            return self.keep_best(min_keep)
        self.keep_from(floor)
        if top_p < 1 and self.weigh(True) >= top_p * total:
            self.keep_mass(&self.logits[0], top_p * total, min_keep)
        elif not settled:
            raise Undecided
        self.complete = True

    def keep_typical(self, double mass, Py_ssize_t min_keep):
        """Keep the tokens whose surprise is nearest the entropy."""
        cdef double entropy = self.entropy(), top = self.largest(), total = self.weigh(True)
        cdef double offset = log(total) - entropy
        cdef int index
        for index in range(self.size):
            self.spread[index] = -min(
                fabs((top - self.logits[index]) / self.temperature + offset), FLT_MAX
            )
        self.keep_mass(&self.spread[0], mass * total, min_keep)
        self.top = NAN

    def keep_within(self, double deviations):
        """Top-n-sigma."""
        self.need_all()
        cdef float top = self.largest()
        self.keep_from(_at_least(top - deviations * bee_deviation(&self.logits[0], self.size, top)))

    def keep_probable(self, double probability):
        """Those with at least this probability, or else the best."""
        self.need_all()
        cdef double share = probability * self.weigh(False)
        if share > 1:
            return self.keep_best(1)
        self.keep_from(self.floor_at(share))

    def drop_likeliest(self, double threshold, Py_ssize_t min_keep):
        """XTC: of the tokens with at least this probability, only the least likely stays."""
        self.need_all()
        self.keep_from(-FLT_MAX)
        cdef double share = threshold * self.weigh(False)
        cdef int count = bee_count_from(&self.logits[0], self.size, self.floor_at(share)) - 1
        if share <= 1 and count > 0 and self.size - count >= min_keep:
            self.apply(self.cut(&self.logits[0], NULL, count), &self.logits[0], False)
            self.top = NAN

    cpdef double entropy(self) except? -1:
        """In nats. It leaves only the candidates with finite logits."""
        self.need_all()
        self.keep_from(-FLT_MAX)
        cdef double total = self.weigh(True), top = self.top, surprise = 0
        cdef int index
        for index in range(self.size):
            surprise += self.weights[index] * (top - self.logits[index])
        return log(total) + surprise / (total * self.temperature)

    def probabilities(self):
        self.need_all()
        total = self.weigh(True)
        return np.asarray(self.weights[: self.size]) / total

    def draw(self, double point):
        """The token at `point`, in [0, 1), of the probabilities laid end to end."""
        self.need_all()
        self.largest()
        if self.size > FEW:
            return self.ids[self.pick(self.temperature, point)]
        self.keep_from(-FLT_MAX)
        point *= self.weigh(True)
        return self.ids[_find(&self.weights[0], self.size, &point)]

    def draw_within(self, double top_p, double temperature, double point):
        """Draw at `temperature` from a long list. Gives -1 if top-p would remove that token.

        To test one token takes far less than to find where top-p cuts.
        """
        self.need_all()
        self.largest()
        cdef double before = self.temperature
        cdef int index = self.pick(max(before * temperature, 1e-30), point)
        cdef float logit = self.logits[index]
        cdef double ahead = self.mass(0, index, before, logit, NULL)
        ahead += self.mass(index, self.size, before, nextafterf(logit, INFINITY), NULL)
        return self.ids[index] if ahead < top_p * self.total() else -1

    cdef double total(self) except? -1:
        """The weight of the candidates together with the unlisted tokens."""
        cdef double total = exp(self.log_total - self.largest())
        if isfinite(total):
            return total
        self.need_all()
        return self.weigh(False)

    cdef need_all(self):
        if not self.complete:
            raise Undecided

    cdef float largest(self) except? -1:
        if isnan(self.top):
            self.top = bee_largest(&self.logits[0], self.size)
        if not isfinite(self.top):
            self.need_all()
            raise NoToken
        return self.top

    cdef float floor_at(self, double share) except? -1:
        """The lowest logit with this share of the best's weight."""
        return _at_least(self.largest() + self.temperature * log(min(share, 1)))

    cdef float floor_for(self, int count) except? -1:
        """A logit that `count` candidates reach, and not too many more: found by counting."""
        cdef float low = -FLT_MAX, middle = self.largest() - 16, step = 8
        while step >= 0.5:
            if bee_count_from(&self.logits[0], self.size, middle) >= count:
                low, middle = middle, middle + step
            else:
                middle -= step
            step /= 2
        return low

    cdef double weigh(self, bint store) except? -1:
        """The sum of the weights, where the best candidate has 1."""
        cdef double top = self.largest(), total = 0
        cdef double *weights = &self.weights[0]
        cdef int index
        if self.size > FEW:
            return self.mass(0, self.size, self.temperature, -FLT_MAX, weights if store else NULL)
        for index in range(self.size):
            weights[index] = 0
            if not isnan(self.logits[index]):
                weights[index] = exp((self.logits[index] - top) / self.temperature)
            total += weights[index]
        return total

    cdef double mass(
        self, int start, int stop, double temperature, float floor, double *weights
    ) noexcept:
        """The weights of a run of candidates, from the logit `floor` up. `top` must be known."""
        cdef float *logits = &self.logits[0] + start
        return bee_exponentials(logits, stop - start, self.top, 1 / temperature, floor, weights)

    cdef int pick(self, double temperature, double point) noexcept:
        """Draw from a long list: first a stretch of it, then a candidate within that."""
        cdef double *weights = &self.weights[0]
        cdef double total = 0
        cdef int start, stop, count = 0
        for start in range(0, self.size, STRETCH):
            stop = min(start + STRETCH, self.size)
            weights[count] = self.mass(start, stop, temperature, -FLT_MAX, NULL)
            total += weights[count]
            count += 1
        point *= total
        start = STRETCH * _find(weights, count, &point)
        count = min(STRETCH, self.size - start)
        self.mass(start, start + count, temperature, -FLT_MAX, weights)
        return start + _find(weights, count, &point)

    cdef float *open_row(self) noexcept:
        """The logits, indexed by token, to edit. Where there is no candidate, they mean nothing."""
        cdef int index
        if self.temperature != 1:
            for index in range(self.size):
                self.logits[index] /= self.temperature
        self.temperature, self.top = 1, NAN
        if self.ids == &self.every[0]:
            return &self.logits[0]
        for index in range(self.size):
            self.spread[self.ids[index]] = self.logits[index]
        return &self.spread[0]

    cdef void close_row(self, const float *row) noexcept:
        cdef int index
        if row == &self.logits[0]:
            return
        for index in range(self.size):
            self.logits[index] = row[self.ids[index]]
        # An unlisted token may be ahead of one that has sunk to its level.
        self.keep_from(-FLT_MAX if self.complete else nextafterf(self.unlisted, INFINITY))

    cdef void keep_from(self, float floor) noexcept:
        self.size = bee_keep_from(&self.logits[0], self.ids, self.size, floor, &self.kept[0])
        self.ids = &self.kept[0]
        self.sort_few()

    cdef void keep_mass(self, const float *keys, double mass, Py_ssize_t min_keep) noexcept:
        """Keep candidates in descending order of key, until their weights reach `mass`."""
        cdef Cut cut = self.cut(keys, &self.weights[0], mass)
        if cut.count < min_keep:
            cut = self.cut(keys, NULL, min_keep)
        self.apply(cut, keys, True)

    cdef Cut cut(self, const float *keys, const double *weights, double amount) noexcept:
        """Where finite keys, in descending order, reach `amount`. Null `weights` count 1 each.

        It adds up buckets of keys, and then looks only into the bucket where the amount is reached.
        """
        cdef int *pending = &self.pending[0]
        cdef const int *looking = &self.every[0]
        cdef int count = self.size, ahead = 0, index, at, bucket, chosen, left
        cdef double high, low, scale
        cdef double mass[BUCKETS]
        while True:
            high = low = keys[looking[0]]
            for index in range(count):
                high, low = max(high, keys[looking[index]]), min(low, keys[looking[index]])
            if high == low:
                break
            scale = (BUCKETS - 0.5) / (high - low)
            for bucket in range(BUCKETS):
                mass[bucket] = 0
            for index in range(count):
                at = looking[index]
                mass[<int>((high - keys[at]) * scale)] += weights[at] if weights else 1
            chosen = 0
            while chosen < BUCKETS - 1 and mass[chosen] < amount:
                amount -= mass[chosen]
                chosen += 1
            left = 0
            for index in range(count):
                at = pending[left] = looking[index]
                bucket = <int>((high - keys[at]) * scale)
                ahead += bucket < chosen
                left += bucket == chosen
            looking, count = pending, left
        index = 0
        while index < count and (amount > 0 or not index):
            amount -= weights[looking[index]] if weights else 1
            index += 1
        return Cut(high, index, ahead + index)

    cdef void apply(self, Cut cut, const float *keys, bint leading) noexcept:
        """Keep the candidates on one side of a cut."""
        cdef int index, size = 0
        cdef bint ahead
        for index in range(self.size):
            ahead = keys[index] > cut.key
            if keys[index] == cut.key and cut.ties:
                ahead, cut.ties = True, cut.ties - 1
            self.kept[size], self.logits[size] = self.ids[index], self.logits[index]
            size += ahead == leading
        self.ids, self.size = &self.kept[0], size
        self.sort_few()

    cdef void sort_few(self) noexcept:
        cdef int index, place, token
        cdef float value
        for index in range(1, self.size if self.size <= FEW else 0):
            place, token, value = index, self.kept[index], self.logits[index]
            while place and (
                self.logits[place - 1] < value
                or (self.logits[place - 1] == value and self.kept[place - 1] > token)
            ):
                self.kept[place], self.logits[place] = self.kept[place - 1], self.logits[place - 1]
                place -= 1
            self.kept[place], self.logits[place] = token, value


cdef float _at_least(double floor) noexcept:
    """The lowest finite float that is not below `floor`."""
    cdef float rounded = max(floor, -FLT_MAX)
    return rounded if rounded >= floor else nextafterf(rounded, INFINITY)
