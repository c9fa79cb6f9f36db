// What a thread needs to take a chunk of states forward and back through a network.
#pragma once

#include "network/network.hpp"

namespace fqi {

struct Activations {
    Matrix output, delta;  // (CHUNK, M); delta is the loss's gradient before the ReLU
    Pattern active;        // of the output, and so also of delta
};

struct Workspace {
    explicit Workspace(const Network& net) : features(net.one_hot ? 0 : net.layers[0].inputs) {
        for (const Layer& layer : net.layers)
            layers.push_back({Matrix(CHUNK, layer.padded_outputs),
                              Matrix(CHUNK, layer.padded_outputs), Pattern(layer.outputs)});
    }

    Pattern features;
    std::vector<Activations> layers;
};

}  // namespace fqi
