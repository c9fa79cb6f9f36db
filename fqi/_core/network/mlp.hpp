// Fitting a Network to weighted samples: what mlp.pyx calls.
//
// The selected states are cut into passes by their number and the network's size alone, and the
// passes' gradients are added up pairwise. So the number of threads changes no bit of the result.
#pragma once

#include <numeric>

#include "network/selection.hpp"
#include "network/workspace.hpp"
#include "runtime/thread_pool.hpp"

#define FQI_KERNELS "network/mlp_kernels.hpp"
#include "runtime/dispatch.hpp"
#undef FQI_KERNELS

namespace fqi {

// The stopping rule of fqi.fitted.projectors.Monitor. The last two fields carry over between calls.
struct Tolerance {
    double atol, rtol;
    Index min_steps;
    Index steps;
    double loss;

    bool stops_at(double next_loss) {
        const double previous = std::exchange(loss, next_loss);
        const bool settled = loss <= atol || std::abs(loss - previous) <= rtol * previous;
        return (++steps >= min_steps && settled) || !std::isfinite(loss);
    }
};

class Fitter {
public:
    // `features` is a borrowed (S, N) array, or null for one-hot states.
    Fitter(int path, Index num_states, const float* features, const std::vector<Index>& widths,
           bool adam, double lr, int threads)
        : net(path, widths, !features, adam, lr), selection_(net, num_states, features),
          threads_(threads) {}

    Network net;

    // Takes up to `max_steps` steps on `count` rows each, and is true if the rule ended the fit.
    // `draws` is (max_steps, count), or null to use the whole batch in every step.
    bool fit(const Batch& batch, const Index* draws, Index count, Index max_steps, Tolerance& rule,
             SignalCheck raised) {
        const FlushDenormals flush;
        Interrupts interrupts(raised);
        double spread = draws ? 0 : selection_.take(batch, nullptr, count);
        ThreadPool pool(threads_for(draws ? count : selection_.states.size()));
        for (Index i = 0; i < max_steps; ++i) {
            if (draws) spread = selection_.take(batch, draws + i * count, count);
            if (rule.stops_at(spread + step(pool))) return true;
            interrupts.after(net.size + net.shared_size * selection_.states.size());
        }
        return false;
    }

    // Writes a layer's output on every state.
    void evaluate(Index layer, double* out) {
        selection_.take_all();
        ThreadPool pool(threads_for(selection_.states.size()));
        each_pass(pool, [&](Index, Range rows, Workspace& work) {
            FQI_DISPATCH(net.path, evaluate(net, selection_, rows, work, layer, out));
        });
    }

private:
    // A pass must earn a thread's waking, and the adding up and the memory of its own gradient.
    static constexpr Index PASS_WORK = 1 << 22, PASS_ROWS = 256;
    static constexpr Index MAX_PASSES = 32, MAX_GRADIENTS_SIZE = 1 << 26;
    static constexpr Index SLICE = 1 << 13;  // of the parameters, in an update

    Selection selection_;
    const int threads_;
    std::vector<Workspace> workspaces_;     // one for each thread
    std::vector<Buffer<float>> gradients_;  // one for each pass; the first ends up as the whole
    std::atomic<unsigned> arrivals_[MAX_PASSES] = {};  // at each block, by where its halves meet

    // A power of two, which is shared evenly among the usual numbers of cores.
    Index count_passes(Index rows) const {
        if (rows < 2 * PASS_ROWS) return 1;
        const Index most = std::min({rows * net.shared_size / PASS_WORK, rows / PASS_ROWS,
                                     MAX_GRADIENTS_SIZE / net.shared_size, MAX_PASSES});
        Index count = 1;
        while (2 * count <= most) count *= 2;
        return count;
    }

    Index threads_for(Index rows) const { return std::min<Index>(threads_, count_passes(rows)); }

    // Calls task(pass, its rows, a workspace) for each pass.
    template <class Task>
    void each_pass(ThreadPool& pool, const Task& task) {
        FQI_DISPATCH(net.path, transpose_weights(net));
        const Index rows = selection_.states.size(), count = count_passes(rows);
        while (Index(workspaces_.size()) < pool.size()) workspaces_.emplace_back(net);
        pool.for_each(count, [&](Index i, Index thread) {
            task(i, Range{rows * i / count, rows * (i + 1) / count}, workspaces_[thread]);
        });
    }

    // Adds up blocks of 2, 4, 8... passes into their first, short of the two halves of the whole.
    // Whoever completes a block's second half does it, so gradients seldom move between cores.
    void fold(Index pass, Index count) {
        for (Index half = 1; 2 * half < count; half *= 2) {
            const Index first = pass & -2 * half;
            if (++arrivals_[first + half] % 2) return;
            FQI_DISPATCH(net.path, collect(gradients_[first + half].get(), gradients_[first].get(),
                                           net.shared_size));
        }
    }

    // Returns the loss before the step.
    double step(ThreadPool& pool) {
        const Index count = count_passes(selection_.states.size());
        while (Index(gradients_.size()) < count)
            gradients_.emplace_back(gradients_.empty() ? net.size : net.shared_size);
        const Buffer<float>& whole = gradients_[0];
        double losses[MAX_PASSES];
        each_pass(pool, [&](Index i, Range rows, Workspace& work) {
            losses[i] = FQI_DISPATCH(
                net.path, differentiate(net, selection_, rows, work, gradients_[i], whole));
            fold(i, count);
        });
        ++net.updates;
        pool.for_each((net.size + SLICE - 1) / SLICE, [&](Index slice, Index) {
            const Index first = slice * SLICE, end = std::min(first + SLICE, net.size);
            const Index shared = std::min(end, net.shared_size) - first;
            if (count > 1 && shared > 0)
                FQI_DISPATCH(net.path,
                             collect(&gradients_[count / 2][first], &whole[first], shared));
            FQI_DISPATCH(net.path, update(net, whole.get(), first, end));
        });
        return std::accumulate(losses, losses + count, 0.0);
    }
};

}  // namespace fqi
