// Soft Q-iteration on tiles. Compiled once per path: see each_path.hpp.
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

// `sums` is scratch space, one number per state.
inline void state_values(const Transitions& mdp, const double* q, double ent_wt, double* v,
                         double* sums) {
    const Index num_actions = mdp.num_actions, end = mdp.padded_states;
    for (Index s = 0; s < end; s += DOUBLE_LANES)
        store(v + s, best_action_value(q + mdp.tile_index(s, 0), num_actions));
    if (is_hard(ent_wt)) return;
    // Separate passes keep the dependency chains short enough for the CPU to overlap them.
    const double coldness = 1 / ent_wt;
    for (Index s = 0; s < end; s += DOUBLE_LANES) {
        const double* tile = q + mdp.tile_index(s, 0);
        const Doubles best = load(v + s);
        Doubles sum = {};
        for (Index a = 0; a < num_actions; ++a)
            sum += exp_nonpositive((load(tile + a * BLOCK) - best) * coldness);
        store(sums + s, sum);
    }
    for (Index s = 0; s < end; s += DOUBLE_LANES)
        store(v + s, load(v + s) + ent_wt * log_at_least_one(load(sums + s)));
}

// Q ← r + γPV, returning the largest change. At a forbidden pair the change is NaN, and ignored.
template <int DIAGONALS = MAX_DIAGONALS>
inline double propagate_diagonals(const Transitions& mdp, const double* reward, double discount,
                                  const double* v, double* q) {
    if constexpr (DIAGONALS > 1)
        if (mdp.offsets.size() < DIAGONALS)
            return propagate_diagonals<DIAGONALS - 1>(mdp, reward, discount, v, q);
    const Index num_actions = mdp.num_actions, end = mdp.padded_states;
    Doubles change = {};
    for (Index s = 0; s < end; s += DOUBLE_LANES) {
        Doubles v_next[DIAGONALS];
        for (int k = 0; k < DIAGONALS; ++k) v_next[k] = load(v + s + mdp.offsets[k]);
        const double* prob = &mdp.diagonals[mdp.tile_index(s & -BLOCK, 0) * DIAGONALS + s % BLOCK];
        Index pair = mdp.tile_index(s, 0);
        for (Index a = 0; a < num_actions; ++a, pair += BLOCK, prob += DIAGONALS * BLOCK) {
            Doubles expected = load(prob) * v_next[0];
            for (int k = 1; k < DIAGONALS; ++k) expected += load(prob + k * BLOCK) * v_next[k];
            const Doubles updated = load(reward + pair) + discount * expected;
            change = larger(magnitude(updated - load(q + pair)), change);
            store(q + pair, updated);
        }
    }
    return largest_lane(change);
}

inline double propagate_rows(const Transitions& mdp, const double* reward, double discount,
                             const double* v, double* q) {
    const Index* row_end = mdp.row_start + 1;
    double change = 0;
    for (Index s = 0, i = 0; s < mdp.num_states; ++s)
        for (Index a = 0, pair = mdp.tile_index(s, 0); a < mdp.num_actions; ++a, pair += BLOCK) {
            double expected = 0;
            for (const Index end = *row_end++; i < end; ++i)
                expected += mdp.prob[i] * v[mdp.successor[i]];
            const double updated = reward[pair] + discount * expected;
            const double moved = __builtin_fabs(updated - q[pair]);
            change = moved > change ? moved : change;
            q[pair] = updated;
        }
    return change;
}

inline Progress iterate(const Transitions& mdp, const Iteration& how, const double* reward,
                        double* q, Interrupts& interrupts) {
    const StateVector v(mdp);
    const Buffer<double> sums(mdp.padded_states);
    Progress progress = {0, INFINITY};
    while (progress.backups < how.max_backups && !(progress.change < how.stop_below)) {
        state_values(mdp, q, how.ent_wt, v.get(), sums.get());
        progress.change = mdp.diagonal()
                              ? propagate_diagonals(mdp, reward, how.discount, v.get(), q)
                              : propagate_rows(mdp, reward, how.discount, v.get(), q);
        ++progress.backups;
        interrupts.after(mdp.work());
    }
    return progress;
}

// Overwrites Q with softmax(Q / α). At α = 0 the actions that tie for the max share equally.
inline void to_policy(const Transitions& mdp, double ent_wt, double* q) {
    constexpr double TIE = 1e-12;
    const bool hard = is_hard(ent_wt);
    const double coldness = hard ? 0 : 1 / ent_wt;
    for (Index s = 0; s < mdp.padded_states; s += DOUBLE_LANES) {
        double* tile = q + mdp.tile_index(s, 0);
        const Doubles best = best_action_value(tile, mdp.num_actions);
        Doubles sum = {};
        for (Index a = 0; a < mdp.num_actions; ++a) {
            const Doubles gap = load(tile + a * BLOCK) - best;
            const Doubles share = hard ? (gap >= -TIE * magnitude(best) ? splat(1) : splat(0))
                                       : exp_nonpositive(gap * coldness);
            store(tile + a * BLOCK, share);
            sum += share;
        }
        for (Index a = 0; a < mdp.num_actions; ++a)
            store(tile + a * BLOCK, load(tile + a * BLOCK) / sum);
    }
}
