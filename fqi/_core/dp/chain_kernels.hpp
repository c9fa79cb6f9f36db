// Sweeps of x ← b + Wx over a policy's chain W. Compiled once per path: see dispatch.hpp.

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

// The pairs that a policy takes, in order. Listing them without a branch saves a misprediction per
// state, and lets their rows be fetched early. Also finds each state's number of entries.
inline std::vector<Choice> list_choices(const Transitions& mdp, Range states, const double* policy,
                                        std::vector<Index>& lengths) {
    std::vector<Choice> choices(2 * (states.end - states.first) + mdp.num_actions);
    Index count = 0;
    for (Index s = states.first; s < states.end; ++s) {
        if (count + mdp.num_actions > Index(choices.size())) choices.resize(2 * choices.size());
        const double* share = policy + mdp.tile_index(s, 0);
        for (Index a = 0; a < mdp.num_actions; ++a) {
            choices[count] = {std::int32_t(s), std::int32_t(a)};
            count += share[a * BLOCK] > 0;
        }
    }
    choices.resize(count);
    for (const Choice choice : choices) {
        const Index* row = mdp.row_start + choice.state * mdp.num_actions + choice.action;
        lengths[choice.state - states.first] += row[1] - row[0];
        prefetch_row(mdp, row[0], row[1]);
    }
    return choices;
}

inline void follow_rows(const Transitions& mdp, const double* policy, double discount,
                        Chain& chain) {
    const Range states = mdp.unpadded(chain.states);
    std::vector<Index> lengths(chain.states.end - states.first);
    const std::vector<Choice> choices = list_choices(mdp, states, policy, lengths);
    chain.make_slices(lengths);
    const Choice *choice = choices.data(), *last = choice + choices.size();
    for (Index s = states.first; s < states.end; ++s) {
        const Index* slice = &chain.slice_start[(s - states.first) / BLOCK];
        const Index room = slice[1];
        Index slot = slice[0] + s % BLOCK;
        double total = 0, stay = 0;
        for (; choice < last && choice->state == s; ++choice) {
            const double share = discount * policy[mdp.tile_index(s, choice->action)];
            const Index* row = mdp.row_start + s * mdp.num_actions + choice->action;
            for (Index i = row[0], end = row[1]; i < end; ++i, slot += BLOCK) {
                const std::int32_t successor = mdp.successor[i];
                const double weight = share * mdp.prob[i];
                total += weight;
                if (successor == s) stay += weight;
                if (slot < room) chain.weight[slot] = weight, chain.successor[slot] = successor;
                else chain.spill(s, successor, weight);
            }
        }
        chain.stay[s - states.first] = stay;
        chain.anchored |= anchors(total, stay, discount);
    }
}

// Makes `chain` that of a policy, given in tiles.
inline void follow(const Transitions& mdp, const double* policy, double discount, Chain& chain) {
    chain.anchored = false;
    if (mdp.diagonal()) follow_diagonals(mdp, policy, discount, chain);
    else follow_rows(mdp, policy, discount, chain);
}

inline void unloop_diagonals(const Transitions& mdp, Chain& chain, double* b) {
    const Index count = mdp.offsets.size(), first = chain.states.first, home = mdp.diagonal_of(0);
    for (Index s = first; s < chain.states.end && home < count; s += DOUBLE_LANES) {
        double* weight = &chain.weight[(s - s % BLOCK - first) * count + s % BLOCK];
        const Doubles scale = 1 / (1 - load(weight + home * BLOCK));
        store(weight + home * BLOCK, Doubles{});
        for (Index k = 0; k < count; ++k)
            store(weight + k * BLOCK, load(weight + k * BLOCK) * scale);
        store(b + s, load(b + s) * scale);
    }
}

inline void unloop_rows(Chain& chain, double* b) {
    const Index first = chain.states.first;
    for (Index s = first; s < chain.states.end; ++s) {
        if (chain.stay[s - first] == 0) continue;
        const double leaving = 1 - chain.stay[s - first];
        const Index* slice = &chain.slice_start[(s - first) / BLOCK];
        for (Index i = slice[0] + s % BLOCK; i < slice[1]; i += BLOCK)
            chain.weight[i] = chain.successor[i] == s ? 0 : chain.weight[i] / leaving;
        b[s] /= leaving;
    }
    for (auto& [s, successor, weight] : chain.overflow)
        weight = successor == s ? 0 : weight / (1 - chain.stay[s - first]);
}

// Jacobi's splitting: solves each equation of x = b + Wx for its own state, which leaves the
// solution as it is and empties the main diagonal.
inline void remove_self_loops(const Transitions& mdp, Chain& chain, double* b) {
    if (mdp.diagonal()) unloop_diagonals(mdp, chain, b);
    else unloop_rows(chain, b);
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
    constexpr int VECTORS = BLOCK / DOUBLE_LANES;
    const double* weight = chain.weight.data();
    const std::int32_t* successor = chain.successor.data();
    const Index* slice = chain.slice_start.data();
    const Index looks_ahead_to = lookahead_end(mdp, chain.successor.size());
    for (Index s = chain.states.first, end = chain.states.end; s < end; s += BLOCK, ++slice) {
        prefetch_ahead(b + s), prefetch_ahead(next + s);
        Doubles sum[VECTORS];
        for (int j = 0; j < VECTORS; ++j) sum[j] = load(b + s + j * DOUBLE_LANES);
        for (Index i = slice[0]; i < slice[1];) {
            prefetch_ahead(weight + i), prefetch_ahead(successor + i);
            if (i < looks_ahead_to)
                for (int lane = 0; lane < BLOCK; ++lane)
                    __builtin_prefetch(x + successor[i + LOOKAHEAD + lane]);
            for (int j = 0; j < VECTORS; ++j, i += DOUBLE_LANES)
                sum[j] += load(weight + i) * gather(x, successor + i);
        }
        for (int j = 0; j < VECTORS; ++j) store(next + s + j * DOUBLE_LANES, sum[j]);
    }
    for (const Entry& entry : chain.overflow)
        next[entry.state] += entry.weight * x[entry.successor];
}

// next = b + Wx
inline void relax(const Transitions& mdp, const Chain& chain, const double* b, const double* x,
                  double* next) {
    if (mdp.diagonal()) relax_diagonals(mdp, chain, b, x, next);
    else relax_rows(mdp, chain, b, x, next);
}

// Moves x to next - shift, and further where a state loops back on itself, as solving for it would.
// But at most twice as far: more would magnify the error in the shift.
// Includes the moves in `interval`, and returns their sum.
inline double adopt(const Transitions& mdp, const Chain& chain, const double* next, double shift,
                    double* x, Interval& interval) {
    const Range states = mdp.unpadded(chain.states);
    Doubles low = splat(interval.low), high = splat(interval.high), sum = {};
    Doubles index = {};
    for (int lane = 0; lane < DOUBLE_LANES; ++lane) index[lane] = lane;
    for (Index s = states.first; s < states.end; s += DOUBLE_LANES) {
        const Doubles gap = load(next + s) - shift - load(x + s);
        const Doubles leaving = larger(1 - load(&chain.stay[s - states.first]), splat(0.5));
        const Doubles move = index < double(states.end - s) ? gap / leaving : Doubles{};
        store(x + s, load(x + s) + move);
        low = smaller(move, low), high = larger(move, high), sum += move;
    }
    interval = {-largest_lane(-low), largest_lane(high)};
    double total = 0;
    for (int lane = 0; lane < DOUBLE_LANES; ++lane) total += sum[lane];
    return total;
}
