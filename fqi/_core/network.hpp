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
            layers.push_back({n, m, padded_n, padded_m, size, Buffer<float>(i > 1 ? m * padded_n : 0),
                              Activations(CHUNK, m, lanes), Buffer<float>(CHUNK * padded_m)});
            size += (1 + n) * padded_m;
        }
        for (auto* buffer : {&parameters, &gradient, &mean, &variance}) *buffer = Buffer<float>(size);
        if (features) inputs = Activations(num_states, widths[0], lanes);
        targets = Buffer<float>(num_states * layers.back().padded_outputs);
        weights = Buffer<float>(num_states * layers.back().padded_outputs);
        states.reserve(num_states);
    }

    const int path;
    const Index num_states;
    const float* const features;
    const bool bias, adam;
    const double lr;

    std::vector<Layer> layers;
    Index size = 0, updates = 0;
    Buffer<float> parameters, gradient, mean, variance;

    // The batch, a row per entry of `states`.
    std::vector<Index> states;
    Activations inputs;
    Buffer<float> targets, weights;

    // Row 0 is the bias, and row 1 + n the weights of input n.
    float* parameter_row(Index layer, Index row) const {
        return &parameters[layers[layer].start + row * layers[layer].padded_outputs];
    }

    void select_all_states() {
        states.clear();
        for (Index s = 0; s < num_states; ++s) append(s);
    }

    // Takes (S, A) tables. A state without weight has no gradient, so it is left out.
    void select_weighted_states(const double* target, const double* weight) {
        const Index actions = layers.back().outputs, stride = layers.back().padded_outputs;
        states.clear();
        for (Index s = 0; s < num_states; ++s) {
            const Index row = states.size() * stride;
            bool weighted = false;
            for (Index a = 0; a < actions; ++a) {
                targets[row + a] = float(target[s * actions + a]);
                weights[row + a] = float(weight[s * actions + a]);
                weighted |= weights[row + a] != 0;
            }
            if (weighted) append(s);
        }
    }

private:
    void append(Index s) {
        const Index width = layers[0].inputs;
        if (features) std::copy_n(features + s * width, width, inputs.row(states.size()));
        states.push_back(s);
    }
};

}  // namespace fqi
