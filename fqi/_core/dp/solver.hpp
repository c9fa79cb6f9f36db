// The steps of modified policy iteration. fqi/dp/solver.py puts them in order.
//
// The states are cut into parts by the MDP alone. A part writes only its own states, and parts are
// combined in a fixed order, so the number of threads changes no bit of the result.
#pragma once

#include <limits>

#include "dp/dp.hpp"
#include "runtime/thread_pool.hpp"

namespace fqi {

constexpr double WIDE_ROUNDOFF = std::numeric_limits<long double>::epsilon() / 2;

struct Problem {
    const double* reward;
    const double* policy;  // to be evaluated; null asks for the best
    double discount, ent_wt;
};

struct Residual {
    double low, high;  // of TV - V
    double size;       // the largest |V| or |TV|
};

struct Evaluation {
    double floor;   // V is first moved by floor / (1 - γ)
    double margin;  // of the candidates; 0 for none
    Index max_sweeps;
    double stop_below;  // of a sweep's change
};

struct Evaluated {
    Index sweeps;
    double change;
};

class Solver {
public:
    // V starts at 0.
    Solver(int path, const Transitions& mdp, const Problem& problem, int threads)
        : path_(path), mdp_(mdp), discount_(problem.discount), ent_wt_(problem.ent_wt),
          parts_(cut(mdp)), pool_(std::min<Index>(threads, 1 + mdp.work() / THREAD_WORK)),
          reward_(mdp.tiles_size()), q_(mdp.tiles_size()), v_(mdp), backed_up_(mdp), x_(mdp),
          next_(mdp), base_(mdp) {
        if (problem.policy) policy_ = mdp.to_tiles(problem.policy, 0);
        each([&](Part& part) {
            mdp.to_tiles(part.states, problem.reward, -INFINITY, reward_.get());
        });
        measure_rewards();
    }

    double reward_size = 0;  // the largest of an allowed pair

    // Q = r + γPV, and TV from that Q.
    Residual back_up() {
        each([&](Part& part) {
            const Range states = part.states, real = mdp_.unpadded(states);
            double *q = q_.get(), *v = v_.get(), *values = backed_up_.get();
            if (at_zero_) {
                const Index first = states.first * mdp_.num_actions;
                std::copy(&reward_[first], &reward_[0] + states.end * mdp_.num_actions, q + first);
                FQI_DISPATCH(path_, hard_values(mdp_, states, q, values));
            } else {
                FQI_DISPATCH(path_,
                             back_up(mdp_, {states, reward_.get(), discount_, v, q, values}));
            }
            adjust_values(states);
            part.interval = FQI_DISPATCH(path_, interval_of_difference(real, values, v));
            part.size = std::max(FQI_DISPATCH(path_, largest_magnitude(states, v)),
                                 FQI_DISPATCH(path_, largest_magnitude(states, values)));
        });
        const Interval residual = interval();
        return {residual.low, residual.high, size()};
    }

    // V ← TV: a step of value iteration.
    void accept() { std::swap(v_, backed_up_), at_zero_ = false; }

    // How many actions fell short of their state's best by at most `margin`, in the last backup.
    Index count_candidates(double margin) {
        each([&](Part& part) {
            part.count = FQI_DISPATCH(
                path_, count_candidates(mdp_, part.states, q_.get(), backed_up_.get(), margin));
        });
        Index count = 0;
        for (const Part& part : parts_) count += part.count;
        return count;
    }

    // Moves V towards the value of the last backup's policy, which is V + x for x = (TV - V) + Wx.
    //
    // If every state passes all its mass on, a constant in x only grows geometrically. So the span
    // of a sweep's change is what counts, and the least change is extrapolated (MacQueen's bound).
    // An episode's end, or a state that is never left, pins that constant down: it counts as a
    // change of 0, which leaves nothing to extrapolate, and the self-loops are solved instead.
    Evaluated evaluate(const Evaluation& how, SignalCheck raised) {
        const bool anchored = follow_policy(how);
        const Index period = mdp_.diagonal() ? 4 : 1;  // where measuring costs as much as sweeping
        Interrupts interrupts(raised);
        Evaluated done = {0, INFINITY};
        while (done.sweeps < how.max_sweeps && !(done.change <= how.stop_below)) {
            const bool measured = ++done.sweeps % period == 0 || done.sweeps == how.max_sweeps;
            const double before = done.change;
            // A candidate that trails by more than a whole sweep's change is unlikely to catch up.
            each([&](Part& part) { sweep(part, measured, std::min(how.margin, before)); });
            std::swap(x_, next_);
            if (measured) done.change = anchored ? interval().size() : interval().span();
            interrupts.after(mdp_.work() / mdp_.num_actions);
            if (!anchored && before < INFINITY && done.change < FAST * before)
                accelerate(how, done, interrupts);
        }
        const double lasting = anchored ? 0 : discount_ * interval().low;
        const double shift = (how.floor + lasting) / (1 - discount_);
        each([&](Part& part) {
            double *v = v_.get(), *x = x_.get();
            for (Index s = part.states.first, end = mdp_.unpadded(part.states).end; s < end; ++s)
                v[s] += x[s] + shift;
        });
        at_zero_ = false;
        return done;
    }

    // Iterative refinement: r becomes r + γPV - V, summed in long double, and V becomes 0. That
    // problem has the solution Q* - V, which is too small for rounding to matter. Call once.
    void recentre() {
        each([&](Part& part) {
            const double* v = v_.get();
            for (Index s = part.states.first; s < mdp_.unpadded(part.states).end; ++s)
                for (Index a = 0; a < mdp_.num_actions; ++a) {
                    const Index* row = mdp_.row_start + s * mdp_.num_actions + a;
                    long double expected = 0;
                    for (Index i = row[0]; i < row[1]; ++i)
                        expected += static_cast<long double>(mdp_.prob[i]) * v[mdp_.successor[i]];
                    double& reward = reward_[mdp_.tile_index(s, a)];
                    if (reward != -INFINITY) reward += discount_ * expected - v[s];
                }
        });
        std::swap(v_, base_), at_zero_ = true;
        measure_rewards();
    }

    // Writes the last backup's Q, with its values and its policy.
    void finish(double* q, double* v, double* policy) {
        each([&](Part& part) {
            const Range states = part.states, real = mdp_.unpadded(states);
            for (Index s = states.first; s < states.end; s += BLOCK)
                for (Index a = 0; a < mdp_.num_actions; ++a)
                    for (int lane = 0; lane < BLOCK; ++lane)
                        q_[mdp_.tile_index(s, a) + lane] += base_.get()[s + lane];
            mdp_.from_tiles(states, q_.get(), q);
            FQI_DISPATCH(path_, hard_values(mdp_, states, q_.get(), backed_up_.get()));
            adjust_values(states);
            std::copy(backed_up_.get() + real.first, backed_up_.get() + real.end, v + real.first);
            mdp_.from_tiles(states, policy_tiles(states), policy);
        });
    }

private:
    // In multiplications: a part's tables fit a core's cache, and a thread earns its waking.
    static constexpr Index PART_WORK = 1 << 15, THREAD_WORK = 1 << 19;
    static constexpr Index GROUPS = 6;
    static constexpr double FAST = 0.8;  // what a sweep may leave of the change

    struct Part {
        Range states;
        Chain chain;
        Interval interval;
        double size;
        Index count;
    };

    const int path_;
    const Transitions& mdp_;
    const double discount_, ent_wt_;
    std::vector<Part> parts_;
    ThreadPool pool_;
    Buffer<double> reward_, q_, policy_;  // tiles
    StateVector v_, backed_up_, x_, next_, base_;
    bool at_zero_ = true;
    bool may_accelerate_ = !mdp_.diagonal() && Index(parts_.size()) >= GROUPS;

    static std::vector<Part> cut(const Transitions& mdp) {
        std::vector<Part> parts;
        for (Index first = 0, end = BLOCK; end <= mdp.padded_states; end += BLOCK) {
            const Index from = first * mdp.num_actions;
            const Index to = std::min(end, mdp.num_states) * mdp.num_actions;
            const Index work = mdp.row_start[to] - mdp.row_start[from] + to - from;
            if (work < PART_WORK && end < mdp.padded_states) continue;
            parts.push_back({{first, end}, {{first, end}}});
            first = end;
        }
        return parts;
    }

    template <class Task>
    void each(const Task& task) {
        pool_.for_each(parts_.size(), [&](Index i, Index) { task(parts_[i]); });
    }

    Interval interval() const {
        Interval all;
        for (const Part& part : parts_) all.include(part.interval);
        return all;
    }

    double size() const {
        double largest = 0;
        for (const Part& part : parts_) largest = std::max(largest, part.size);
        return largest;
    }

    void measure_rewards() {
        each([&](Part& part) {
            const Index width = mdp_.num_actions;
            const Range pairs = {part.states.first * width, part.states.end * width};
            part.size = FQI_DISPATCH(path_, largest_finite(pairs, reward_.get()));
        });
        reward_size = size();
    }

    // Turns max_a Q, in `backed_up_`, into the value that the problem asks for.
    void adjust_values(Range states) {
        double* values = backed_up_.get();
        if (policy_.get())
            FQI_DISPATCH(path_, policy_values(mdp_, states, policy_.get(), q_.get(), values));
        else if (!baseline::is_hard(ent_wt_))
            FQI_DISPATCH(path_, soften(mdp_, states, q_.get(), ent_wt_, values, next_.get()));
        std::fill(values + mdp_.unpadded(states).end, values + states.end, 0);
    }

    // The given policy, or that of Q in Q's place. Ties share equally, so that symmetric states
    // keep equal values, and their actions still tie at the end.
    const double* policy_tiles(Range states) {
        if (policy_.get()) return policy_.get();
        FQI_DISPATCH(path_, to_policy(mdp_, states, ent_wt_, q_.get()));
        return q_.get();
    }

    // Sets up x = b + Wx, with b in `backed_up_` and x = b. Returns whether W is anchored.
    bool follow_policy(const Evaluation& how) {
        double *b = backed_up_.get(), *v = v_.get();
        each([&](Part& part) {
            part.chain.candidates.clear();
            if (how.margin > 0)
                FQI_DISPATCH(path_, list_candidates(mdp_, q_.get(), b, how.margin, part.chain));
            FQI_DISPATCH(path_, follow(mdp_, policy_tiles(part.states), discount_, part.chain));
        });
        bool anchored = false;
        for (const Part& part : parts_) anchored |= part.chain.anchored;
        each([&](Part& part) {
            const Range states = part.states;
            for (Index s = states.first, end = mdp_.unpadded(states).end; s < end; ++s)
                b[s] = b[s] - v[s] - how.floor;
            FQI_DISPATCH(path_, copy_candidates(mdp_, discount_, anchored, part.chain));
            for (Candidate& candidate : part.chain.candidates)
                candidate.b = candidate.b - v[candidate.state] - how.floor;
            if (anchored) FQI_DISPATCH(path_, remove_self_loops(mdp_, part.chain, b));
            std::copy(b + states.first, b + states.end, x_.get() + states.first);
        });
        return anchored;
    }

    void sweep(Part& part, bool measured, double margin) {
        const Range real = mdp_.unpadded(part.states);
        double *x = x_.get(), *next = next_.get();
        FQI_DISPATCH(path_, relax(mdp_, part.chain, backed_up_.get(), x, next));
        FQI_DISPATCH(path_, try_candidates(part.chain, margin, x, next));
        if (measured) part.interval = FQI_DISPATCH(path_, interval_of_difference(real, next, x));
    }

    // Gauss-Seidel over a few groups of parts, which saves a quarter of the sweeps on a chain that
    // mixes fast. It would spoil the constant in x, so that is held still: the sweeps solve
    // x = b + Wx - μ, where μ follows γ times the mean of x. This may diverge on another chain, so
    // the first slow sweep ends it for good. A plain sweep follows, whose bound holds for any x.
    void accelerate(const Evaluation& how, Evaluated& done, Interrupts& interrupts) {
        const Index count = parts_.size();
        const auto is_worthwhile = [&] {
            return may_accelerate_ && done.change > 2 * how.stop_below &&
                   done.sweeps + 1 < how.max_sweeps;
        };
        double *x = x_.get(), *next = next_.get();
        double mu = discount_ * (interval().low + interval().high) / 2;
        while (is_worthwhile()) {
            Interval change;
            for (Index group = 0; group < GROUPS; ++group) {
                const Index first = count * group / GROUPS, end = count * (group + 1) / GROUPS;
                pool_.for_each(end - first, [&](Index i, Index) {
                    sweep(parts_[first + i], false, std::min(how.margin, done.change));
                });
                double total = 0;
                for (const Part* part = &parts_[first]; part <= &parts_[end - 1]; ++part)
                    total += FQI_DISPATCH(path_, adopt(mdp_, part->chain, next, mu, x, change));
                mu += discount_ * total / mdp_.num_states;
            }
            may_accelerate_ = change.span() < FAST * done.change;
            // Never low enough to end the evaluation without the plain sweep.
            done = {done.sweeps + 1, std::max(change.span(), 2 * how.stop_below)};
            interrupts.after(mdp_.work() / mdp_.num_actions);
        }
    }
};

}  // namespace fqi
