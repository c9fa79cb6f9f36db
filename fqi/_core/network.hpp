// The memory of a float32 ReLU network and of its optimiser. N inputs and M outputs to a layer.
//
// A layer is one (1 + N, M) matrix whose first row is the bias, and each row of activations has a
// constant 1 just before it. The bias and its gradient then come out of the matrix products for
// free. Rows are padded with zeros to whole vectors; the padding gets no gradient and stays zero.
#pragma once

#include "runtime.hpp"

namespace fqi {

// States go through the network this many at a time, so that their activations stay in cache.
constexpr Index CHUNK = 96;

// Rows of floats, each preceded by a 1.
class Activations {
public:
    Activations() = default;
    Activations(Index rows, Index width, Index lanes)
        : stride(round_up(width, lanes) + lanes), lanes_(lanes), storage_(rows * stride) {
        for (Index i = 0; i < rows; ++i) row(i)[-1] = 1;
    }
    float* row(Index i) const { return storage_.get() + i * stride + lanes_; }

    Index stride = 0;

private:
    Index lanes_ = 0;
    Buffer<float> storage_;
};

struct Layer {
    Index inputs, outputs, padded_inputs, padded_outputs;
    Index start;               // of its matrix, among the network's parameters
    Buffer<float> transposed;  // (M, padded N), without the bias: for the backward pass
    Activations output;        // (CHUNK, M)
    Buffer<float> delta;       // (CHUNK, padded M): the loss's gradient before the ReLU
};

// The stopping rule, checked after each step. The last two fields carry over from call to call.
struct Tolerance {
    double atol, rtol;
    Index min_steps;
    Index steps;
    double loss;
};

// Samples: row i asks for Q(state[i], action[i]) to be target[i].
struct Batch {
    const Index *state, *action;
    const double *target, *weight;
};

struct Network {
    // `widths` runs from the features to the actions. `features` is a borrowed (S, N) array, or
    // null for one-hot states, whose first layer is then a look-up. Only an MLP has biases.
    Network(int path, Index num_states, const float* features, const std::vector<Index>& widths,
            bool adam, double lr)
        : path(path), num_states(num_states), features(features), bias(widths.size() > 2),
          adam(adam), lr(lr) {
        const Index lanes = 4 << path;
        for (std::size_t i = 1; i < widths.size(); ++i) {
            const Index n = widths[i - 1], m = widths[i];
            const Index padded_n = round_up(n, lanes), padded_m = round_up(m, lanes);
            layers.push_back({n, m, padded_n, padded_m, size,
                              Buffer<float>(i > 1 ? m * padded_n : 0), Activations(CHUNK, m, lanes),
                              Buffer<float>(CHUNK * padded_m)});
            size += (1 + n) * padded_m;
        }
        for (auto* each : {&parameters, &gradient, &mean, &variance}) *each = Buffer<float>(size);
        if (features) inputs = Activations(num_states, widths[0], lanes);
        targets = Buffer<float>(num_states * layers.back().padded_outputs);
        weights = Buffer<float>(num_states * layers.back().padded_outputs);
        states.reserve(num_states);
        row_of_.assign(num_states, -1);
        pairs_.resize(num_states * widths.back());
    }

    const int path;
    const Index num_states;
    const float* const features;
    const bool bias, adam;
    const double lr;

    std::vector<Layer> layers;
    Index size = 0, updates = 0;
    Buffer<float> parameters, gradient, mean, variance;

    // What is selected, a row per entry of `states`.
    std::vector<Index> states;
    Activations inputs;
    Buffer<float> targets, weights;

    // Row 0 is the bias, and row 1 + n the weights of input n.
    float* parameter_row(Index layer, Index row) const {
        return &parameters[layers[layer].start + row * layers[layer].padded_outputs];
    }

    void select_all_states() {
        clear();
        for (Index s = 0; s < num_states; ++s) append(s);
    }

    // Selects `count` rows of the batch: those in `draws`, or else the first. Under squared error,
    // the samples of a pair act as one at their weighted mean, so each state is evaluated once, and
    // one without weight not at all. Returns the loss that this leaves out: Σ w (y - mean)².
    double select(const Batch& batch, const Index* draws, Index count) {
        const Index actions = layers.back().outputs, stride = layers.back().padded_outputs;
        double spread = 0;
        clear();
        for (Index k = 0; k < count; ++k) {
            const Index i = draws ? draws[k] : k, s = batch.state[i];
            const double w = batch.weight[i], y = batch.target[i];
            if (float(w) == 0) continue;
            if (row_of_[s] < 0) {
                append(s);
                std::fill_n(&pairs_[row_of_[s] * actions], actions, Pair{});
            }
            Pair& pair = pairs_[row_of_[s] * actions + batch.action[i]];
            const double gap = y - pair.mean;  // Welford's update
            pair.weight += w;
            pair.mean += gap * (w / pair.weight);
            spread += w * gap * (y - pair.mean);
        }
        for (std::size_t row = 0; row < states.size(); ++row)
            for (Index a = 0; a < actions; ++a) {
                targets[row * stride + a] = float(pairs_[row * actions + a].mean);
                weights[row * stride + a] = float(pairs_[row * actions + a].weight);
            }
        return spread;
    }

    // One checkpoint of the parameters and the optimiser.
    void save() {
        saved_.clear();
        for (auto* each : {&parameters, &mean, &variance})
            saved_.insert(saved_.end(), each->get(), each->get() + size);
        saved_updates_ = updates;
    }

    void restore() {
        if (saved_.empty()) throw std::logic_error("nothing was saved");
        Index i = 0;
        for (auto* each : {&parameters, &mean, &variance})
            std::copy_n(&saved_[size * i++], size, each->get());
        updates = saved_updates_;
    }

private:
    struct Pair {
        double weight, mean;
    };
    std::vector<Index> row_of_;  // of each state in `states`, or -1
    std::vector<Pair> pairs_;
    std::vector<float> saved_;
    Index saved_updates_ = 0;

    void clear() {
        for (const Index s : states) row_of_[s] = -1;
        states.clear();
    }

    void append(Index s) {
        const Index width = layers[0].inputs;
        if (features) std::copy_n(features + s * width, width, inputs.row(states.size()));
        row_of_[s] = states.size();
        states.push_back(s);
    }
};

}  // namespace fqi
