// Fitting a Network to weighted samples: the entry points that mlp.pyx calls.
#pragma once

#include "network.hpp"

#define FQI_KERNELS "mlp_kernels.hpp"
#include "each_path.hpp"
#undef FQI_KERNELS

namespace fqi {

// Takes up to `max_steps` steps on `count` rows each, and is true if the rule ended the fit.
// `draws` is (max_steps, count), or null to use the whole batch in every step.
// The rule is the same as in fqi.fitted.projectors.Monitor.
inline bool fit_network(Network& net, const Batch& batch, const Index* draws, Index count,
                        Index max_steps, Tolerance& rule, SignalCheck raised) {
    const FlushDenormals flush;
    Interrupts interrupts(raised);
    double spread = draws ? 0 : net.select(batch, nullptr, count);
    const Index lookups = net.features ? 0 : net.layers[0].inputs * net.layers[0].padded_outputs;
    for (Index i = 0; i < max_steps; ++i) {
        const double previous = rule.loss;
        if (draws) spread = net.select(batch, draws + i * count, count);
        rule.loss = spread + (FQI_DISPATCH(net.path, step(net)));
        ++rule.steps;
        if (!std::isfinite(rule.loss)) return true;
        if (rule.steps >= rule.min_steps &&
            (rule.loss <= rule.atol || std::abs(rule.loss - previous) <= rule.rtol * previous))
            return true;
        interrupts.after(net.size + (net.size - lookups) * net.states.size());
    }
    return false;
}

inline void evaluate_network(Network& net, Index layer, double* out) {
    const FlushDenormals flush;
    net.select_all_states();
    FQI_DISPATCH(net.path, evaluate(net, layer, out));
}

}  // namespace fqi
