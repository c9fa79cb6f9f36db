// A policy's discounted Markov chain, W(s,s') = γ Σ_a π(a|s) P(s'|s,a), for a range of states.
#pragma once

#include <utility>

#include "transitions.hpp"

namespace fqi {

// The least and the greatest of some numbers.
struct Extent {
    double low = INFINITY, high = -INFINITY;

    void include(Extent more) { low = std::min(low, more.low), high = std::max(high, more.high); }
    double size() const { return std::max(high, -low); }
};

// An action that is nearly as good as the policy's, and is tried beside it.
struct Rival {
    std::int32_t state, length;
    Index first;  // of its row in the MDP
    double b;     // its Q - V
};

// It has the MDP's own form: diagonals, as (states / BLOCK, diagonals, BLOCK) weights, or CSR, in
// which a row may list a successor more than once.
struct Chain {
    Range states;
    std::vector<double> weight;
    std::vector<std::int32_t> successor;
    std::vector<Index> row_end;
    std::vector<Rival> rivals;
    bool anchored = false;  // some state may end the episode, or is never left
};

constexpr double NEARLY_ALL = 1 - 1e-9;

// Whether a state whose weights sum to `total`, with `stay` on itself, anchors its chain.
inline bool anchors(double total, double stay, double discount) {
    return total < discount * NEARLY_ALL || stay > discount * NEARLY_ALL;
}

}  // namespace fqi
