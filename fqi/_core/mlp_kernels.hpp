// Forward, backward and update of a Network under the loss Σ w (Q - Y)².
// Compiled once per path: see each_path.hpp.
#include "vector.hpp"
#include "matmul_kernels.hpp"

// Rows [first, first + count) of the selected states.
struct Chunk {
    Index first, count;
};

// The input to a layer, from the column of ones on if there are biases.
struct Input {
    const float* data;
    Index stride, width;
    Index first_parameter;  // of the matching rows of the layer's matrix
};

FQI_INLINE Input input_to(const Network& net, Index l, Chunk chunk) {
    const Layer& layer = net.layers[l];
    const Activations& from = l ? net.layers[l - 1].output : net.inputs;
    return {from.row(l ? 0 : chunk.first) - net.bias, from.stride, layer.inputs + net.bias,
            layer.start + (net.bias ? 0 : layer.padded_outputs)};
}

// The first layer on one-hot states. Without biases, it is also the last and has no ReLU.
inline void look_up(const Network& net, Chunk chunk) {
    const Layer& layer = net.layers[0];
    const float* bias = net.parameter_row(0, 0);
    for (Index i = 0; i < chunk.count; ++i) {
        const float* row = net.parameter_row(0, 1 + net.states[chunk.first + i]);
        for (Index j = 0; j < layer.padded_outputs; j += FLOAT_LANES) {
            Floats x = load(row + j) + load(bias + j);
            if (net.bias) x = x < 0 ? Floats{} : x;
            store(layer.output.row(i) + j, x);
        }
    }
}

inline void look_up_gradient(const Network& net, Chunk chunk) {
    const Index width = net.layers[0].padded_outputs;
    float* bias = net.gradient.get();
    for (Index i = 0; i < chunk.count; ++i) {
        float* row = bias + (1 + net.states[chunk.first + i]) * width;
        for (Index j = 0; j < width; j += FLOAT_LANES) {
            const Floats delta = load(&net.layers[0].delta[i * width + j]);
            store(row + j, load(row + j) + delta);
            if (net.bias) store(bias + j, load(bias + j) + delta);
        }
    }
}

inline void forward(const Network& net, Chunk chunk) {
    const Index depth = net.layers.size();
    if (!net.features) look_up(net, chunk);
    for (Index l = net.features ? 0 : 1; l < depth; ++l) {
        const Layer& layer = net.layers[l];
        const Input x = input_to(net, l, chunk);
        const Product p = {x.data, x.stride, 1,
                           &net.parameters[x.first_parameter], layer.padded_outputs,
                           layer.output.row(0), layer.output.stride,
                           chunk.count, x.width, layer.padded_outputs};
        if (l + 1 < depth) multiply<Then::RELU>(p);
        else multiply<Then::STORE>(p);
    }
}

// Returns the chunk's loss, and sets the last layer's delta to 2 w (Q - Y).
inline double squared_error(const Network& net, Chunk chunk) {
    const Layer& last = net.layers.back();
    const Index width = last.padded_outputs;
    Floats sum = {};
    for (Index i = 0; i < chunk.count; ++i)
        for (Index j = 0; j < width; j += FLOAT_LANES) {
            const Index pair = (chunk.first + i) * width + j;
            const Floats error = load(last.output.row(i) + j) - load(&net.targets[pair]);
            const Floats weighted = load(&net.weights[pair]) * error;
            store(&last.delta[i * width + j], 2 * weighted);
            sum += weighted * error;
        }
    double loss = 0;
    for (int lane = 0; lane < FLOAT_LANES; ++lane) loss += sum[lane];
    return loss;
}

// Adds the chunk's share to the gradient.
inline void backward(const Network& net, Chunk chunk) {
    for (Index l = net.layers.size() - 1; l >= (net.features ? 0 : 1); --l) {
        const Layer& layer = net.layers[l];
        const Input x = input_to(net, l, chunk);
        multiply<Then::ADD>({x.data, 1, x.stride,
                             layer.delta.get(), layer.padded_outputs,
                             &net.gradient[x.first_parameter], layer.padded_outputs,
                             x.width, chunk.count, layer.padded_outputs});
        if (l == 0) break;
        const Layer& below = net.layers[l - 1];
        multiply<Then::MASK>({layer.delta.get(), layer.padded_outputs, 1,
                              layer.transposed.get(), layer.padded_inputs,
                              below.delta.get(), below.padded_outputs,
                              chunk.count, layer.outputs, layer.padded_inputs,
                              below.output.row(0), below.output.stride});
    }
    if (!net.features) look_up_gradient(net, chunk);
}

inline void transpose_weights(const Network& net) {
    for (std::size_t l = 1; l < net.layers.size(); ++l) {
        const Layer& layer = net.layers[l];
        const float* weights = net.parameter_row(l, 1);
        for (Index m = 0; m < layer.outputs; ++m)
            for (Index n = 0; n < layer.inputs; ++n)
                layer.transposed[m * layer.padded_inputs + n] =
                    weights[n * layer.padded_outputs + m];
    }
}

// One step of torch.optim.Adam or SGD at their defaults. Clears the gradient.
inline void update(Network& net) {
    constexpr double BETA1 = 0.9, BETA2 = 0.999, EPSILON = 1e-8;
    float *__restrict p = net.parameters.get(), *__restrict g = net.gradient.get();
    float *__restrict m = net.mean.get(), *__restrict v = net.variance.get();
    const Index size = net.size;
    if (net.adam) {
        const double t = ++net.updates;
        const float step = net.lr / (1 - std::pow(BETA1, t));
        const float unbias = 1 / std::sqrt(1 - std::pow(BETA2, t));
        for (Index i = 0; i < size; ++i) {
            m[i] += float(1 - BETA1) * (g[i] - m[i]);
            v[i] = float(BETA2) * v[i] + float(1 - BETA2) * g[i] * g[i];
            p[i] -= step * m[i] / (__builtin_sqrtf(v[i]) * unbias + float(EPSILON));
        }
    } else {
        const float step = net.lr;
        for (Index i = 0; i < size; ++i) p[i] -= step * g[i];
    }
    std::memset(g, 0, size * sizeof(float));
}

// Takes one step on the selected states, and returns the loss before it.
inline double step(Network& net) {
    const Index rows = net.states.size();
    double loss = 0;
    transpose_weights(net);
    for (Index first = 0; first < rows; first += CHUNK) {
        const Chunk chunk = {first, std::min(CHUNK, rows - first)};
        forward(net, chunk);
        loss += squared_error(net, chunk);
        backward(net, chunk);
    }
    update(net);
    return loss;
}

// Writes one layer's output on the selected states, a row each.
inline void evaluate(const Network& net, Index l, double* out) {
    const Layer& layer = net.layers[l];
    const Index rows = net.states.size();
    for (Index first = 0; first < rows; first += CHUNK) {
        const Chunk chunk = {first, std::min(CHUNK, rows - first)};
        forward(net, chunk);
        for (Index i = 0; i < chunk.count; ++i)
            for (Index j = 0; j < layer.outputs; ++j) *out++ = layer.output.row(i)[j];
    }
}
