// The parameters of a float32 ReLU network, with its optimiser. N inputs and M outputs to a layer.
//
// Rows are padded with zeros to whole vectors. The padding gets no gradient, and stays zero for as
// long as all else is finite.
#pragma once

#include <atomic>

#include "network/matrix.hpp"

namespace fqi {

struct Layer {
    Index inputs, outputs, padded_inputs, padded_outputs;
    Index bias_start = 0, weight_start = 0, stride = 0;  // among the network's parameters
    Matrix transposed = {};                              // (N, M), for the forward pass

    // These take the parameters, or a gradient. The weights are (M, N), but (N, M) in a table.
    float* bias(const Buffer<float>& all) const { return &all[bias_start]; }
    Rows weights(const Buffer<float>& all) const { return {&all[weight_start], stride}; }
};

struct Network {
    // `widths` runs from the features to the actions. On one-hot states, the first layer is a
    // table with a row per state. Only an MLP has biases.
    Network(int path, const std::vector<Index>& widths, bool one_hot, bool adam, double lr)
        : path(path), one_hot(one_hot), has_biases(widths.size() > 2), adam(adam), lr(lr) {
        const Index lanes = 4 << path;
        for (std::size_t l = 1; l < widths.size(); ++l) {
            const Index n = widths[l - 1], m = widths[l];
            layers.push_back({n, m, round_up(n, lanes), round_up(m, lanes)});
            Layer& layer = layers.back();
            layer.bias_start = reserve(layer.padded_outputs);
            if (is_table(l - 1)) continue;
            layer.stride = row_stride(layer.padded_inputs);
            layer.weight_start = reserve(round_up(m, 4) * layer.stride);
            layer.transposed = Matrix(layer.padded_inputs, layer.padded_outputs);
        }
        shared_size = size;
        if (one_hot) {
            layers[0].stride = layers[0].padded_outputs;
            layers[0].weight_start = reserve(widths[0] * layers[0].stride);
        }
        for (auto* each : {&parameters, &mean, &variance}) *each = Buffer<float>(size);
    }

    const int path;
    const bool one_hot, has_biases, adam;
    const double lr;

    std::vector<Layer> layers;
    Index size = 0, shared_size = 0;  // the latter ends before the table: all states use those
    Index updates = 0;
    Buffer<float> parameters, mean, variance;
    std::atomic<bool> overflowed = false;  // some parameter has not been finite

    bool is_table(Index l) const { return one_hot && l == 0; }

    // Row 0 is the bias, and row 1 + n the weights of input n.
    float* parameter(Index l, Index row, Index output) const {
        if (row == 0) return layers[l].bias(parameters) + output;
        const Rows weights = layers[l].weights(parameters);
        return is_table(l) ? weights[row - 1] + output : weights[output] + row - 1;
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
    std::vector<float> saved_;
    Index saved_updates_ = 0;

    // Each array starts on a cache line.
    Index reserve(Index floats) {
        size += round_up(floats, 16);
        return size - round_up(floats, 16);
    }
};

}  // namespace fqi
