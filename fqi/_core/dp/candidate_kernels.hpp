// Action elimination, for hard backups in CSR form. Compiled once per path: see dispatch.hpp.
//
// Late in a solve only a few actions can still overtake the policy's. Trying those in each sweep
// improves the policy without another pass over the whole MDP.

FQI_INLINE bool is_candidate(double q, double best, double margin) {
    return (best - q <= margin) & (best - q > TIE * __builtin_fabs(best));
}

inline Index count_candidates(const Transitions& mdp, Range states, const double* q,
                              const double* best, double margin) {
    Index count = 0;
    for (Index s = states.first; s < states.end; s += BLOCK)
        for (Index a = 0; a < mdp.num_actions; ++a) {
            const double* tile = q + mdp.tile_index(s, a);
            for (int lane = 0; lane < BLOCK; ++lane)
                count += is_candidate(tile[lane], best[s + lane], margin);
        }
    return count;
}

// Leaves each candidate's Q in its `b`.
inline void list_candidates(const Transitions& mdp, const double* q, const double* best,
                            double margin, Chain& chain) {
    chain.candidates.resize(count_candidates(mdp, chain.states, q, best, margin) + 1);
    Candidate* candidate = chain.candidates.data();
    for (Index s = chain.states.first; s < mdp.unpadded(chain.states).end; ++s) {
        const Index* row = mdp.row_start + s * mdp.num_actions;
        const double* tile = q + mdp.tile_index(s, 0);
        for (Index a = 0; a < mdp.num_actions; ++a) {
            const std::int32_t length = row[a + 1] - row[a];
            *candidate = {std::int32_t(s), length, row[a], tile[a * BLOCK]};
            candidate += is_candidate(tile[a * BLOCK], best[s], margin);
        }
    }
    chain.candidates.resize(candidate - chain.candidates.data());
}

// Copies the candidates' rows side by side, discounted. Unless the chain is anchored, it drops
// those that may end the episode, which would make the extrapolation overshoot.
inline void copy_candidates(const Transitions& mdp, double discount, bool anchored, Chain& chain) {
    constexpr Index AHEAD = 12;
    Candidate* candidates = chain.candidates.data();
    const Index count = chain.candidates.size();
    Index length = 0, kept = 0;
    for (const Candidate& candidate : chain.candidates) length += candidate.length;
    chain.candidate_weight.resize(length), chain.candidate_successor.resize(length);
    for (Index r = 0, j = 0; r < count; ++r) {
        const Candidate candidate = candidates[r];
        const Candidate& later = candidates[std::min(r + AHEAD, count - 1)];
        prefetch_row(mdp, later.first, later.first + later.length);
        candidates[kept] = {candidate.state, candidate.length, j, candidate.b};
        double total = 0;
        for (Index i = candidate.first; i < candidate.first + candidate.length; ++i, ++j) {
            total += chain.candidate_weight[j] = discount * mdp.prob[i];
            chain.candidate_successor[j] = mdp.successor[i];
        }
        kept += anchored || total >= discount * NEARLY_ALL;
    }
    chain.candidates.resize(kept);
}

// Raises `next` to what each candidate earns from x, and drops those that trail by over `margin`.
inline void try_candidates(Chain& chain, double margin, const double* x, double* next) {
    const double* weight = chain.candidate_weight.data();
    const std::int32_t* successor = chain.candidate_successor.data();
    // Separate passes let the reads of x overlap.
    chain.earned.resize(chain.candidates.size());
    double* earned = chain.earned.data();
    for (const Candidate& candidate : chain.candidates) {
        const Index end = candidate.first + candidate.length;
        *earned++ = candidate.b + dot(weight, successor, x, candidate.first, end);
    }
    earned = chain.earned.data();
    Candidate* kept = chain.candidates.data();
    for (const Candidate candidate : chain.candidates) {
        const double best = next[candidate.state] = std::max(next[candidate.state], *earned);
        *kept = candidate;
        kept += best - *earned++ <= margin;
    }
    chain.candidates.resize(kept - chain.candidates.data());
}
