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

// Raises `next` to what each rival earns from x, and drops those that trail by more than `margin`.
inline void try_rivals(const Transitions& mdp, double discount, double margin, Chain& chain,
                       const double* x, double* next) {
    constexpr Index AHEAD = 16;
    Rival* rivals = chain.rivals.data();
    Index kept = 0;
    for (Index i = 0, count = chain.rivals.size(); i < count; ++i) {
        const Rival rival = rivals[i], &later = rivals[std::min(i + AHEAD, count - 1)];
        prefetch_row(mdp, later.first, later.first + later.length);
        const double expected =
            dot(mdp.prob, mdp.successor, x, rival.first, rival.first + rival.length);
        const double earned = rival.b + discount * expected;
        next[rival.state] = std::max(next[rival.state], earned);
        rivals[kept] = rival;
        kept += next[rival.state] - earned <= margin;
    }
    chain.rivals.resize(kept);
}
