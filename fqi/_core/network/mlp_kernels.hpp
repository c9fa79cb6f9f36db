// Forward, backward and update of a Network under the loss Σ w (Q - Y)².
// Compiled once per path: see dispatch.hpp.
#include "runtime/vector.hpp"
#include "network/matmul_kernels.hpp"
#include "network/pattern_kernels.hpp"

// Rows [first, first + count) of the selection, on their way through the network.
struct Chunk {
    const Network& net;
    const Selection& selection;
    Workspace& work;
    Index first, count;
};

FQI_INLINE Rows input_to(const Chunk& chunk, Index l) {
    return l ? chunk.work.layers[l - 1].output : chunk.selection.inputs.from(chunk.first);
}

// The first layer on one-hot states. Without biases, it is also the last and has no ReLU.
inline void look_up(const Chunk& chunk) {
    const Layer& layer = chunk.net.layers[0];
    const Rows table = layer.weights(chunk.net.parameters), output = chunk.work.layers[0].output;
    const float* bias = layer.bias(chunk.net.parameters);
    for (Index i = 0; i < chunk.count; ++i) {
        const float* row = table[chunk.selection.states[chunk.first + i]];
        for (Index j = 0; j < layer.padded_outputs; j += FLOAT_LANES) {
            const Floats x = load(row + j) + load(bias + j);
            store(output[i] + j, chunk.net.has_biases ? relu(x) : x);
        }
    }
}

// A state is selected only once, so no two passes write the same row.
inline void look_up_gradient(const Chunk& chunk, const Buffer<float>& gradient) {
    const Layer& layer = chunk.net.layers[0];
    for (Index i = 0; i < chunk.count; ++i) {
        float* row = layer.weights(gradient)[chunk.selection.states[chunk.first + i]];
        for (Index j = 0; j < layer.padded_outputs; j += FLOAT_LANES)
            store(row + j, load(chunk.work.layers[0].delta[i] + j));
    }
}

// Up to and including layer `last`.
inline void forward(const Chunk& chunk, Index last) {
    const Network& net = chunk.net;
    if (net.one_hot) look_up(chunk);
    for (Index l = net.one_hot; l <= last; ++l) {
        const Layer& layer = net.layers[l];
        const Rows x = input_to(chunk, l);
        Pattern& pattern = l ? chunk.work.layers[l - 1].active : chunk.work.features;
        // Skipping 0 × NaN would hide an overflow.
        if (net.overflowed) pattern.density = 1;
        else if (l || chunk.selection.has_sparse_inputs)
            find_pattern(x, chunk.count, layer.inputs, pattern);
        // output = x Wᵀ + b
        const Product p = {x.data, x.stride, 1, layer.transposed, chunk.work.layers[l].output,
                           chunk.count, layer.inputs, layer.padded_outputs,
                           {layer.bias(net.parameters), 0}};
        if (&layer == &net.layers.back())
            multiply<Then::STORE>(p, pattern.by_row.get(), pattern.density);
        else multiply<Then::RELU>(p, pattern.by_row.get(), pattern.density);
    }
}

// Returns the chunk's loss, and sets the last layer's delta to 2 w (Q - Y).
inline double squared_error(const Chunk& chunk) {
    const Rows q = chunk.work.layers.back().output, delta = chunk.work.layers.back().delta;
    const Rows targets = chunk.selection.targets.from(chunk.first);
    const Rows weights = chunk.selection.weights.from(chunk.first);
    Floats sum = {};
    for (Index j = 0; j < chunk.net.layers.back().padded_outputs; j += FLOAT_LANES)
        for (Index i = 0; i < chunk.count; ++i) {
            const Floats error = load(q[i] + j) - load(targets[i] + j);
            const Floats weighted = load(weights[i] + j) * error;
            store(delta[i] + j, 2 * weighted);
            sum += weighted * error;
        }
    double loss = 0;
    for (int lane = 0; lane < FLOAT_LANES; ++lane) loss += sum[lane];
    return loss;
}

// db += Σ_i delta[i]. Four sums at once hide the latency of an addition.
inline void add_bias_gradient(Rows delta, Index rows, Index columns, float* bias) {
    for (Index column = 0; column < columns; column += FLOAT_LANES) {
        Floats sum[4] = {};
        Index i = 0;
        for (; i + 4 <= rows; i += 4) FQI_EACH(j, 4) sum[j] += load(delta[i + j] + column);
        for (; i < rows; ++i) sum[0] += load(delta[i] + column);
        store(bias + column, load(bias + column) + ((sum[0] + sum[1]) + (sum[2] + sum[3])));
    }
}

// Adds the chunk's share to the gradient, but for a table's.
inline void backward(const Chunk& chunk, const Buffer<float>& gradient) {
    const Network& net = chunk.net;
    for (Index l = net.layers.size() - 1; l >= 0; --l) {
        const Layer& layer = net.layers[l];
        const Rows delta = chunk.work.layers[l].delta;
        const Pattern& active = chunk.work.layers[l].active;
        if (net.has_biases)
            add_bias_gradient(delta, chunk.count, layer.padded_outputs, layer.bias(gradient));
        if (net.is_table(l)) break;
        const Rows x = input_to(chunk, l);
        // dW += deltaᵀ x
        multiply<Then::ADD>({delta.data, 1, delta.stride, x, layer.weights(gradient),
                             layer.outputs, chunk.count, layer.padded_inputs},
                            active.by_column.get(), active.density);
        if (l == 0) break;
        // The delta below = delta W, where x > 0
        multiply<Then::MASK>({delta.data, delta.stride, 1, layer.weights(net.parameters),
                              chunk.work.layers[l - 1].delta,
                              chunk.count, layer.outputs, layer.padded_inputs, {}, x},
                             active.by_row.get(), active.density);
    }
}

// Returns the loss of some selected rows, and adds their gradient up. A table's goes into `whole`.
inline double differentiate(const Network& net, const Selection& selection, Range rows,
                            Workspace& work, const Buffer<float>& gradient,
                            const Buffer<float>& whole) {
    double loss = 0;
    for (Index first = rows.first; first < rows.end; first += CHUNK) {
        const Chunk chunk = {net, selection, work, first, std::min(CHUNK, rows.end - first)};
        forward(chunk, net.layers.size() - 1);
        loss += squared_error(chunk);
        backward(chunk, gradient);
        if (net.one_hot) look_up_gradient(chunk, whole);
    }
    return loss;
}

// Writes one layer's output on some selected rows, each in its place.
inline void evaluate(const Network& net, const Selection& selection, Range rows, Workspace& work,
                     Index l, double* out) {
    const Index width = net.layers[l].outputs;
    for (Index first = rows.first; first < rows.end; first += CHUNK) {
        const Index count = std::min(CHUNK, rows.end - first);
        forward({net, selection, work, first, count}, l);
        for (Index i = 0; i < count; ++i)
            std::copy_n(work.layers[l].output[i], width, out + (first + i) * width);
    }
}

inline void transpose_weights(const Network& net) {
    for (std::size_t l = net.one_hot; l < net.layers.size(); ++l) {
        const Layer& layer = net.layers[l];
        transpose(layer.weights(net.parameters), layer.outputs, layer.inputs, layer.transposed);
    }
}

// Adds `part` to `whole`, and clears it.
inline void collect(float* __restrict part, float* __restrict whole, Index count) {
    for (Index i = 0; i < count; ++i) whole[i] += part[i], part[i] = 0;
}

// A step of torch.optim.Adam or SGD at their defaults, on some parameters. Clears their gradient.
inline void update(Network& net, float* __restrict g, Index first, Index end) {
    constexpr double BETA1 = 0.9, BETA2 = 0.999, EPSILON = 1e-8;
    float* __restrict p = net.parameters.get();
    float *__restrict m = net.mean.get(), *__restrict v = net.variance.get();
    if (net.adam) {
        const float step = net.lr / (1 - std::pow(BETA1, net.updates));
        const float unbias = 1 / std::sqrt(1 - std::pow(BETA2, net.updates));
        for (Index i = first; i < end; ++i) {
            m[i] += float(1 - BETA1) * (g[i] - m[i]);
            v[i] = float(BETA2) * v[i] + float(1 - BETA2) * g[i] * g[i];
            p[i] -= step * m[i] / (__builtin_sqrtf(v[i]) * unbias + float(EPSILON));
            g[i] = 0;
        }
    } else {
        const float step = net.lr;
        for (Index i = first; i < end; ++i) p[i] -= step * g[i], g[i] = 0;
    }
    int overflowed = 0;
    for (Index i = first; i < end; ++i) overflowed |= !(__builtin_fabsf(p[i]) < INFINITY);
    if (overflowed) net.overflowed = true;
}
