// The states that a step works on, a row each, with their features, targets and weights.
#pragma once

#include "network/network.hpp"

namespace fqi {

// Samples: row i asks for Q(state[i], action[i]) to be target[i].
struct Batch {
    const Index *state, *action;
    const double *target, *weight;
};

class Selection {
public:
    // `features` is a borrowed (S, N) array, or null for one-hot states.
    Selection(const Network& net, Index num_states, const float* features)
        : inputs(features ? num_states : 0, net.layers[0].padded_inputs),
          targets(num_states, net.layers.back().padded_outputs),
          weights(num_states, net.layers.back().padded_outputs), features_(features),
          width_(net.layers[0].inputs), actions_(net.layers.back().outputs),
          row_of_(num_states, -1), pairs_(num_states * actions_) {
        states.reserve(num_states);
        const Index size = features ? num_states * width_ : 0;
        has_sparse_inputs = 2 * std::count(features, features + size, 0.0f) > size;
    }

    std::vector<Index> states;
    Matrix inputs, targets, weights;
    bool has_sparse_inputs;  // most features are zero

    void take_all() {
        clear();
        for (std::size_t s = 0; s < row_of_.size(); ++s) append(s);
    }

    // Selects `count` rows of the batch: those in `draws`, or else the first. Under squared error,
    // the samples of a pair act as one at their weighted mean, so each state is evaluated once, and
    // one without weight not at all. Returns the loss that this leaves out: Σ w (y - mean)².
    double take(const Batch& batch, const Index* draws, Index count) {
        double spread = 0;
        clear();
        for (Index k = 0; k < count; ++k) {
            const Index i = draws ? draws[k] : k, s = batch.state[i];
            const double w = batch.weight[i], y = batch.target[i];
            if (float(w) == 0) continue;
            if (row_of_[s] < 0) {
                append(s);
                std::fill_n(&pairs_[row_of_[s] * actions_], actions_, Pair{});
            }
            Pair& pair = pairs_[row_of_[s] * actions_ + batch.action[i]];
            if (pair.weight == 0) {
                pair = {w, y};
                continue;
            }
            const double gap = y - pair.mean;  // Welford's update
            pair.weight += w;
            pair.mean += gap * (w / pair.weight);
            spread += w * gap * (y - pair.mean);
        }
        for (std::size_t row = 0; row < states.size(); ++row)
            for (Index a = 0; a < actions_; ++a) {
                targets[row][a] = float(pairs_[row * actions_ + a].mean);
                weights[row][a] = float(pairs_[row * actions_ + a].weight);
            }
        return spread;
    }

private:
    struct Pair {
        double weight, mean;
    };
    const float* const features_;
    const Index width_, actions_;
    std::vector<Index> row_of_;  // of each state in `states`, or -1
    std::vector<Pair> pairs_;

    void clear() {
        for (const Index s : states) row_of_[s] = -1;
        states.clear();
    }

    void append(Index s) {
        if (features_) std::copy_n(features_ + s * width_, width_, inputs[states.size()]);
        row_of_[s] = states.size();
        states.push_back(s);
    }
};

}  // namespace fqi
