// Sweeps of x ← b + Wx over a policy's chain W. Compiled once per path: see each_path.hpp.

// Of x - y. Padding is left out, as it would spoil the span.
inline Extent extent_of_difference(Range states, const double* x, const double* y) {
    Doubles low[2] = {splat(INFINITY), splat(INFINITY)}, high[2] = {-low[0], -low[0]};
    Index s = states.first;
    while (s + 2 * DOUBLE_LANES <= states.end)
        for (int j = 0; j < 2; ++j, s += DOUBLE_LANES) {
            const Doubles difference = load(x + s) - load(y + s);
            low[j] = smaller(difference, low[j]), high[j] = larger(difference, high[j]);
        }
    Extent extent = {-largest_lane(-smaller(low[0], low[1])),
                     largest_lane(larger(high[0], high[1]))};
    for (; s < states.end; ++s) extent.include({x[s] - y[s], x[s] - y[s]});
    return extent;
}

// inf if there is a NaN.
inline double largest_magnitude(Range range, const double* x) {
    Doubles largest = {};
    for (Index i = range.first; i < range.end; i += DOUBLE_LANES)
        largest = larger(smaller(magnitude(load(x + i)), splat(INFINITY)), largest);
    return largest_lane(largest);
}

// The largest finite magnitude.
inline double largest_finite(Range range, const double* x) {
    Doubles largest = {};
    for (Index i = range.first; i < range.end; i += DOUBLE_LANES) {
        const Doubles size = magnitude(load(x + i));
        largest = larger(size < splat(INFINITY) ? size : Doubles{}, largest);
    }
    return largest_lane(largest);
}

// v(s) = Σ_a π(a|s) Q(s,a), where Q may be -inf if π is 0.
inline void policy_values(const Transitions& mdp, Range states, const double* policy,
                          const double* q, double* v) {
    for (Index s = states.first; s < states.end; s += DOUBLE_LANES) {
        Doubles sum = {};
        for (Index a = 0, pair = mdp.tile_index(s, 0); a < mdp.num_actions; ++a, pair += BLOCK) {
            const Doubles share = load(policy + pair);
            sum += share * (share > 0 ? load(q + pair) : Doubles{});
        }
        store(v + s, sum);
    }
}

inline void follow_diagonals(const Transitions& mdp, const double* policy, double discount,
                             Chain& chain) {
    const Index count = mdp.offsets.size(), first = chain.states.first, home = mdp.diagonal_of(0);
    chain.weight.resize((chain.states.end - first) * count);
    for (Index s = first; s < chain.states.end; s += DOUBLE_LANES) {
        const Index lane = s % BLOCK;
        const double* share = policy + mdp.tile_index(s, 0);
        const std::uint32_t* piece = mdp.diagonals_of(s);
        double* weight = &chain.weight[(s - lane - first) * count + lane];
        Doubles total = {}, stay = {};
        for (Index k = 0; k < count; ++k) {
            Doubles sum = {};
            for (Index a = 0; a < mdp.num_actions; ++a)
                sum += load(share + a * BLOCK) * load(mdp.pieces[piece[a * count + k]].prob + lane);
            sum *= discount;
            store(weight + k * BLOCK, sum);
            total += sum;
            if (k == home) stay = sum;
        }
        for (int j = 0; j < DOUBLE_LANES && s + j < mdp.num_states && !chain.anchored; ++j)
            chain.anchored = anchors(total[j], stay[j], discount);
    }
}

FQI_INLINE void prefetch_row(const Transitions& mdp, Index first, Index end) {
    __builtin_prefetch(mdp.prob + first), __builtin_prefetch(mdp.prob + end);
    __builtin_prefetch(mdp.successor + first), __builtin_prefetch(mdp.successor + end);
}

inline void follow_rows(const Transitions& mdp, const double* policy, double discount,
                        Chain& chain) {
    const Range states = mdp.unpadded(chain.states);
    const Index num_actions = mdp.num_actions;
    // Listing the chosen actions first, without a branch, saves a misprediction per state.
    struct Choice {
        Index s, a;
    };
    const Index pairs = (states.end - states.first) * num_actions;
    const std::unique_ptr<Choice[]> chosen(new Choice[pairs]);
    Index count = 0, length = 0;
    for (Index s = states.first; s < states.end; ++s)
        for (Index a = 0; a < num_actions; ++a) {
            chosen[count] = {s, a};
            count += policy[mdp.tile_index(s, a)] > 0;
        }
    for (Index c = 0; c < count; ++c) {
        const Index* row = mdp.row_start + chosen[c].s * num_actions + chosen[c].a;
        length += row[1] - row[0];
        prefetch_row(mdp, row[0], row[1]);
    }
    chain.weight.resize(length), chain.successor.resize(length);
    chain.row_end.resize(states.end - states.first);
    double* weight = chain.weight.data();
    std::int32_t* successor = chain.successor.data();
    bool anchored = false;
    for (Index s = states.first, c = 0, j = 0; s < states.end; ++s) {
        double total = 0, stay = 0;
        for (; c < count && chosen[c].s == s; ++c) {
            const double share = discount * policy[mdp.tile_index(s, chosen[c].a)];
            const Index* row = mdp.row_start + s * num_actions + chosen[c].a;
            for (Index i = row[0], end = row[1]; i < end; ++i, ++j) {
                total += weight[j] = share * mdp.prob[i];
                if ((successor[j] = mdp.successor[i]) == s) stay += weight[j];
            }
        }
        chain.row_end[s - states.first] = j;
        anchored |= anchors(total, stay, discount);
    }
    chain.anchored = anchored;
}

// Makes `chain` that of a policy, given in tiles.
inline void follow(const Transitions& mdp, const double* policy, double discount, Chain& chain) {
    chain.anchored = false;
    if (mdp.diagonal()) follow_diagonals(mdp, policy, discount, chain);
    else follow_rows(mdp, policy, discount, chain);
}

// Jacobi's splitting: solves each equation of x = b + Wx for its own state, which leaves the
// solution as it is and empties the main diagonal.
inline void remove_self_loops(const Transitions& mdp, Chain& chain, double* b) {
    const Index count = mdp.offsets.size(), first = chain.states.first, home = mdp.diagonal_of(0);
    if (!mdp.diagonal()) {
        for (Index s = first, start = 0; s < mdp.unpadded(chain.states).end; ++s) {
            const Index end = chain.row_end[s - first];
            double stay = 0;
            for (Index i = start; i < end; ++i)
                if (chain.successor[i] == s) stay += std::exchange(chain.weight[i], 0);
            if (stay > 0) {
                for (Index i = start; i < end; ++i) chain.weight[i] /= 1 - stay;
                b[s] /= 1 - stay;
            }
            start = end;
        }
    } else if (home < count) {
        for (Index s = first; s < chain.states.end; s += DOUBLE_LANES) {
            double* weight = &chain.weight[(s - s % BLOCK - first) * count + s % BLOCK];
            const Doubles scale = 1 / (1 - load(weight + home * BLOCK));
            store(weight + home * BLOCK, Doubles{});
            for (Index k = 0; k < count; ++k)
                store(weight + k * BLOCK, load(weight + k * BLOCK) * scale);
            store(b + s, load(b + s) * scale);
        }
    }
}

template <int DIAGONALS = MAX_DIAGONALS>
__attribute__((noinline)) void relax_diagonals(const Transitions& mdp, const Chain& chain,
                                               const double* b, const double* x, double* next) {
    if constexpr (DIAGONALS > 1)
        if (mdp.offsets.size() < DIAGONALS)
            return relax_diagonals<DIAGONALS - 1>(mdp, chain, b, x, next);
    const double *shifted[DIAGONALS], *weight = chain.weight.data();
    for (int k = 0; k < DIAGONALS; ++k) shifted[k] = x + mdp.offsets[k];
    const Range states = chain.states;
    for (Index s = states.first; s < states.end; s += BLOCK, weight += DIAGONALS * BLOCK)
        for (int lane = 0; lane < BLOCK; lane += DOUBLE_LANES) {
            Doubles sum = load(b + s + lane);
            for (int k = 0; k < DIAGONALS; ++k)
                sum += load(weight + k * BLOCK + lane) * load(shifted[k] + s + lane);
            store(next + s + lane, sum);
        }
}

inline void relax_rows(const Transitions& mdp, const Chain& chain, const double* b, const double* x,
                       double* next) {
    const Range states = mdp.unpadded(chain.states);
    const double* weight = chain.weight.data();
    const std::int32_t* successor = chain.successor.data();
    const Index* row_end = chain.row_end.data();
    for (Index s = states.first, i = 0; s < states.end; ++s)
        next[s] = b[s] + dot(weight, successor, x, i, *row_end), i = *row_end++;
}

// next = b + Wx
inline void relax(const Transitions& mdp, const Chain& chain, const double* b, const double* x,
                  double* next) {
    if (mdp.diagonal()) relax_diagonals(mdp, chain, b, x, next);
    else relax_rows(mdp, chain, b, x, next);
}
