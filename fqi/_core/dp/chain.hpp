// A policy's discounted Markov chain, W(s,s') = γ Σ_a π(a|s) P(s'|s,a), for a range of states.
#pragma once

#include <numeric>

#include "dp/transitions.hpp"

namespace fqi {

// The least and the greatest of some numbers.
struct Interval {
    double low = INFINITY, high = -INFINITY;

    void include(Interval more) { low = std::min(low, more.low), high = std::max(high, more.high); }
    double span() const { return high - low; }
    double size() const { return std::max(high, -low); }
};

// An action that is nearly as good as the policy's, and is tried beside it.
struct Candidate {
    std::int32_t state, length;
    Index first;  // of its row: in the MDP, and then in the chain's copy
    double b;     // its Q - V
};

struct Choice {
    std::int32_t state, action;
};

struct Entry {
    std::int32_t state, successor;
    double weight;
};

// Each block of states has a *slice* of (columns, BLOCK) weights, so that a vector holds one entry
// of neighbouring rows. If the MDP has diagonals, they are the columns. Otherwise each weight has a
// successor, short rows are padded with zeros, and what a very long row has left over is listed.
struct Chain {
    Range states;
    std::vector<double> weight;
    std::vector<std::int32_t> successor;
    std::vector<Index> slice_start;
    std::vector<Entry> overflow;
    std::vector<double> stay;  // W(s,s)
    std::vector<Candidate> candidates;
    std::vector<double> candidate_weight, earned;
    std::vector<std::int32_t> candidate_successor;
    bool anchored = false;  // some state may end the episode, or is never left

    // Makes empty slices for rows of these lengths. Padding at most doubles a slice.
    void make_slices(const std::vector<Index>& lengths) {
        slice_start.assign(1, 0);
        for (auto block = lengths.begin(); block < lengths.end(); block += BLOCK) {
            const Index longest = *std::max_element(block, block + BLOCK);
            const Index total = std::accumulate(block, block + BLOCK, Index(0));
            const Index columns = std::min(longest, 2 * total / BLOCK);
            slice_start.push_back(slice_start.back() + columns * BLOCK);
        }
        weight.assign(slice_start.back(), 0), successor.assign(slice_start.back(), 0);
        stay.assign(lengths.size(), 0);
        overflow.clear();
    }

    __attribute__((cold, noinline)) void spill(std::int32_t s, std::int32_t s_next, double share) {
        overflow.push_back({s, s_next, share});
    }
};

constexpr double NEARLY_ALL = 1 - 1e-9;

// Whether a state whose weights sum to `total`, with `stay` on itself, anchors its chain.
inline bool anchors(double total, double stay, double discount) {
    return total < discount * NEARLY_ALL || stay > discount * NEARLY_ALL;
}

}  // namespace fqi
