// Action elimination, for hard backups in CSR form. Compiled once per path: see each_path.hpp.
//
// Late in a solve only a few actions can still overtake the policy's. Trying those in each sweep
// improves the policy without another pass over the whole MDP.

FQI_INLINE bool is_rival(double q, double best, double margin) {
    return (best - q <= margin) & (best - q > TIE * __builtin_fabs(best));
}

inline Index count_rivals(const Transitions& mdp, Range states, const double* q, const double* best,
                          double margin) {
    Index count = 0;
    for (Index s = states.first; s < states.end; s += BLOCK)
        for (Index a = 0; a < mdp.num_actions; ++a) {
            const double* tile = q + mdp.tile_index(s, a);
            for (int lane = 0; lane < BLOCK; ++lane)
                count += is_rival(tile[lane], best[s + lane], margin);
        }
    return count;
}

// Leaves each rival's Q in its `b`.
inline void list_rivals(const Transitions& mdp, const double* q, const double* best, double margin,
                        Chain& chain) {
    chain.rivals.resize(count_rivals(mdp, chain.states, q, best, margin) + 1);
    Rival* rival = chain.rivals.data();
    for (Index s = chain.states.first; s < mdp.unpadded(chain.states).end; ++s) {
        const Index* row = mdp.row_start + s * mdp.num_actions;
        const double* tile = q + mdp.tile_index(s, 0);
        for (Index a = 0; a < mdp.num_actions; ++a) {
            *rival = {std::int32_t(s), std::int32_t(row[a + 1] - row[a]), row[a], tile[a * BLOCK]};
            rival += is_rival(tile[a * BLOCK], best[s], margin);
        }
    }
    chain.rivals.resize(rival - chain.rivals.data());
}

// Copies the rivals' rows side by side, discounted. Unless the chain is anchored, it drops those
// that may end the episode, which would make the extrapolation overshoot.
inline void copy_rivals(const Transitions& mdp, double discount, bool anchored, Chain& chain) {
    constexpr Index AHEAD = 12;
    Rival* rivals = chain.rivals.data();
    const Index count = chain.rivals.size();
    Index length = 0, kept = 0;
    for (const Rival& rival : chain.rivals) length += rival.length;
    chain.rival_weight.resize(length), chain.rival_successor.resize(length);
    for (Index r = 0, j = 0; r < count; ++r) {
        const Rival rival = rivals[r], &later = rivals[std::min(r + AHEAD, count - 1)];
        prefetch_row(mdp, later.first, later.first + later.length);
        rivals[kept] = {rival.state, rival.length, j, rival.b};
        double total = 0;
        for (Index i = rival.first; i < rival.first + rival.length; ++i, ++j) {
            total += chain.rival_weight[j] = discount * mdp.prob[i];
            chain.rival_successor[j] = mdp.successor[i];
        }
        kept += anchored || total >= discount * NEARLY_ALL;
    }
    chain.rivals.resize(kept);
}

// Raises `next` to what each rival earns from x, and drops those that trail by more than `margin`.
inline void try_rivals(Chain& chain, double margin, const double* x, double* next) {
    const double* weight = chain.rival_weight.data();
    const std::int32_t* successor = chain.rival_successor.data();
    // Separate passes let the reads of x overlap.
    chain.earned.resize(chain.rivals.size());
    double* earned = chain.earned.data();
    for (const Rival& rival : chain.rivals)
        *earned++ = rival.b + dot(weight, successor, x, rival.first, rival.first + rival.length);
    earned = chain.earned.data();
    Rival* kept = chain.rivals.data();
    for (const Rival rival : chain.rivals) {
        const double best = next[rival.state] = std::max(next[rival.state], *earned);
        *kept = rival;
        kept += best - *earned++ <= margin;
    }
    chain.rivals.resize(kept - chain.rivals.data());
}
