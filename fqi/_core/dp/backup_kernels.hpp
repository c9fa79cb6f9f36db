// Soft Q-iteration on tiles. Compiled once per path: see dispatch.hpp.
//
//   V(s) = α log Σ_a exp(Q(s,a) / α), or max_a Q(s,a) at α = 0
//   Q(s,a) ← r(s,a) + γ Σ_s' P(s'|s,a) V(s')
//
// A forbidden pair has r = Q = -inf, which drops out of the max and of the sum.

// Below this, 1 / α would overflow.
FQI_INLINE bool is_hard(double ent_wt) { return ent_wt < 1e-300; }

FQI_INLINE Doubles best_action_value(const double* q, Index num_actions) {
    Doubles best = load(q);
    for (Index a = 1; a < num_actions; ++a) best = larger(load(q + a * BLOCK), best);
    return best;
}

inline void hard_values(const Transitions& mdp, Range states, const double* q, double* v) {
    for (Index s = states.first; s < states.end; s += DOUBLE_LANES)
        store(v + s, best_action_value(q + mdp.tile_index(s, 0), mdp.num_actions));
}

// Σ_a exp((Q - V) / α) on N vectors of states, where V = max_a Q. The best action's term is 1, and
// keeping the larger of each two values met leaves exactly the other actions to compute.
template <int N>
FQI_INLINE void sum_exponentials(const Transitions& mdp, Index s, const double* q, double coldness,
                                 const double* v, double* sums) {
    const double* tile[N];
    Doubles kept[N], sum[N], term[N];
    FQI_EACH(j, N) {
        tile[j] = q + mdp.tile_index(s + j * DOUBLE_LANES, 0);
        kept[j] = load(tile[j]), sum[j] = splat(1);
    }
    for (Index a = 1; a < mdp.num_actions; ++a) {
        FQI_EACH(j, N) {
            const Doubles next = load(tile[j] + a * BLOCK);
            term[j] = (smaller(next, kept[j]) - load(v + s + j * DOUBLE_LANES)) * coldness;
            kept[j] = larger(next, kept[j]);
        }
        exp_nonpositive(term);
        FQI_EACH(j, N) sum[j] += term[j];
    }
    FQI_EACH(j, N) store(sums + s + j * DOUBLE_LANES, sum[j]);
}

// Turns max_a Q into the soft value. `sums` is scratch space, one number per state.
template <int N = 4>
inline void soften(const Transitions& mdp, Range states, const double* q, double ent_wt, double* v,
                   double* sums) {
    constexpr Index STEP = N * DOUBLE_LANES;
    const Index end = states.end - (states.end - states.first) % STEP;
    const double coldness = 1 / ent_wt;
    for (Index s = states.first; s < end; s += STEP)
        sum_exponentials<N>(mdp, s, q, coldness, v, sums);
    for (Index s = states.first; s < end; s += STEP) {
        Doubles x[N];
        FQI_EACH(j, N) x[j] = load(sums + s + j * DOUBLE_LANES);
        log_at_least_one(x);
        FQI_EACH(j, N) {
            double* value = v + s + j * DOUBLE_LANES;
            store(value, load(value) + ent_wt * x[j]);
        }
    }
    if constexpr (N > 1) soften<1>(mdp, {end, states.end}, q, ent_wt, v, sums);
}

// One pass of Q ← r + γPV, which also leaves max_a Q in `best`.
struct Sweep {
    Range states;
    const double* reward;
    double discount;
    const double* v;
    double *q, *best;
};

// These return the largest change. At a forbidden pair the change is NaN, and ignored.
template <int DIAGONALS = MAX_DIAGONALS>
__attribute__((noinline)) double sweep_diagonals(const Transitions& mdp, const Sweep sweep) {
    if constexpr (DIAGONALS > 1)
        if (mdp.offsets.size() < DIAGONALS) return sweep_diagonals<DIAGONALS - 1>(mdp, sweep);
    constexpr int VECTORS = BLOCK / DOUBLE_LANES;
    const Index num_actions = mdp.num_actions, first = sweep.states.first, end = sweep.states.end;
    const Piece* pieces = mdp.pieces.data();
    const double* shifted[DIAGONALS];
    for (int k = 0; k < DIAGONALS; ++k) shifted[k] = sweep.v + mdp.offsets[k];
    Doubles change[VECTORS] = {};
    const std::uint32_t* piece = mdp.diagonals_of(first);
    for (Index s = first, pair = first * num_actions; s < end; s += BLOCK) {
        Doubles v_next[DIAGONALS][VECTORS], best[VECTORS];
        for (int j = 0; j < VECTORS; ++j) {
            for (int k = 0; k < DIAGONALS; ++k)
                v_next[k][j] = load(shifted[k] + s + j * DOUBLE_LANES);
            best[j] = splat(-INFINITY);
        }
        for (Index a = 0; a < num_actions; ++a, pair += BLOCK, piece += DIAGONALS)
            for (int j = 0, lane = 0; j < VECTORS; ++j, lane += DOUBLE_LANES) {
                Doubles expected = load(pieces[piece[0]].prob + lane) * v_next[0][j];
                for (int k = 1; k < DIAGONALS; ++k)
                    expected += load(pieces[piece[k]].prob + lane) * v_next[k][j];
                const Doubles updated =
                    load(sweep.reward + pair + lane) + sweep.discount * expected;
                change[j] = larger(magnitude(updated - load(sweep.q + pair + lane)), change[j]);
                best[j] = larger(updated, best[j]);
                store(sweep.q + pair + lane, updated);
            }
        for (int j = 0; j < VECTORS; ++j) store(sweep.best + s + j * DOUBLE_LANES, best[j]);
    }
    for (int j = 1; j < VECTORS; ++j) change[0] = larger(change[j], change[0]);
    return largest_lane(change[0]);
}

// Random reads of V keep the CPU from running ahead in the arrays that are read in order.
template <class T>
FQI_INLINE void prefetch_ahead(const T* place) {
    __builtin_prefetch(place + 256);
}

// Once V outgrows a core's cache, it pays to fetch each value this many entries before its use.
constexpr Index LOOKAHEAD = 64, CACHED_STATES = 1 << 16;

// The entry up to which a pass over this many entries should look ahead.
FQI_INLINE Index lookahead_end(const Transitions& mdp, Index entries) {
    return mdp.num_states > CACHED_STATES ? entries - LOOKAHEAD : 0;
}

// Σ weight[i] x[index[i]] for i from `first` up to `end`.
template <bool LOOKS_AHEAD = false>
FQI_INLINE double dot(const double* weight, const std::int32_t* index, const double* x, Index first,
                      Index end) {
    double sum = 0;
    for (Index i = first; i < end; ++i) {
        if constexpr (LOOKS_AHEAD) __builtin_prefetch(x + index[i + LOOKAHEAD]);
        sum += weight[i] * x[index[i]];
    }
    return sum;
}

template <bool LOOKS_AHEAD>
double sweep_rows(const Transitions& mdp, const Sweep sweep) {
    const Range states = mdp.unpadded(sweep.states);
    const Index* row_end = mdp.row_start + states.first * mdp.num_actions;
    double change = 0;
    for (Index s = states.first, i = *row_end++; s < states.end; ++s)
        for (Index a = 0, pair = mdp.tile_index(s, 0); a < mdp.num_actions; ++a, pair += BLOCK) {
            if constexpr (LOOKS_AHEAD) {
                prefetch_ahead(mdp.prob + i), prefetch_ahead(mdp.successor + i);
                prefetch_ahead(sweep.reward + pair), prefetch_ahead(sweep.q + pair);
                prefetch_ahead(row_end);
            }
            const double expected = dot<LOOKS_AHEAD>(mdp.prob, mdp.successor, sweep.v, i, *row_end);
            i = *row_end++;
            const double updated = sweep.reward[pair] + sweep.discount * expected;
            const double moved = __builtin_fabs(updated - sweep.q[pair]);
            change = moved > change ? moved : change;
            sweep.q[pair] = updated;
        }
    hard_values(mdp, sweep.states, sweep.q, sweep.best);
    return change;
}

inline double back_up(const Transitions& mdp, const Sweep sweep) {
    if (mdp.diagonal()) return sweep_diagonals(mdp, sweep);
    const Index entries = mdp.row_start[mdp.num_states * mdp.num_actions];
    const Index end = mdp.row_start[mdp.unpadded(sweep.states).end * mdp.num_actions];
    return end < lookahead_end(mdp, entries) ? sweep_rows<true>(mdp, sweep)
                                             : sweep_rows<false>(mdp, sweep);
}

constexpr double TIE = 1e-12;

// Overwrites Q with softmax(Q / α). At α = 0 the actions that tie for the max share equally.
inline void to_policy(const Transitions& mdp, Range states, double ent_wt, double* q) {
    const bool hard = is_hard(ent_wt);
    const double coldness = hard ? 0 : 1 / ent_wt;
    for (Index s = states.first; s < states.end; s += DOUBLE_LANES) {
        double* tile = q + mdp.tile_index(s, 0);
        const Doubles best = best_action_value(tile, mdp.num_actions);
        Doubles sum = {};
        for (Index a = 0; a < mdp.num_actions; ++a) {
            Doubles share[] = {load(tile + a * BLOCK) - best};
            if (hard) share[0] = share[0] >= -TIE * magnitude(best) ? splat(1) : splat(0);
            else share[0] *= coldness, exp_nonpositive(share);
            store(tile + a * BLOCK, share[0]);
            sum += share[0];
        }
        for (Index a = 0; a < mdp.num_actions; ++a)
            store(tile + a * BLOCK, load(tile + a * BLOCK) / sum);
    }
}
