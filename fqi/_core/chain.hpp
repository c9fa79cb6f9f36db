// A policy's discounted Markov chain, W(s,s') = γ Σ_a π(a|s) P(s'|s,a), for a range of states.
#pragma once

#include <utility>

#include "transitions.hpp"

namespace fqi {

// The least and the greatest of some numbers.
struct Extent {
    double low = INFINITY, high = -INFINITY;

    void include(Extent other) { low = std::min(low, other.low), high = std::max(high, other.high); }
    double size() const { return std::max(high, -low); }
};

// It has the MDP's own form: diagonals, as (states / BLOCK, diagonals, BLOCK) weights, or CSR, in
// which a row may list a successor more than once.
struct Chain {
    Range states;
    std::vector<double> weight;
    std::vector<std::int32_t> successor;
    std::vector<Index> row_end;
    bool anchored = false;  // some state may end the episode, or is never left
};

// Whether a state whose weights sum to `total`, with `stay` on itself, anchors its chain.
inline bool anchors(double total, double stay, double discount) {
    const double nearly_all = discount * (1 - 1e-9);
    return total < nearly_all || stay > nearly_all;
}

}  // namespace fqi
