// Dynamic programming on row-major (S, A) tables: the entry points that dp.pyx calls.
#pragma once

#include "chain.hpp"
#include "transitions.hpp"

namespace fqi {

struct Iteration {
    double discount, ent_wt;
    Index max_backups;
    double stop_below;  // of the largest change in Q
};

struct Progress {
    Index backups;
    double change;  // the largest, in the last backup
};

struct Episode {
    const double* initial;
    Index horizon;
    double discount;
};

}  // namespace fqi

#define FQI_KERNELS "dp_kernels.hpp"
#include "each_path.hpp"
#undef FQI_KERNELS

namespace fqi {

// Backs `q` up in place. With an episode, also writes the visitation of the final policy.
inline Progress q_iteration(int path, const Transitions& mdp, const Iteration& how,
                            const double* reward, double* q, const Episode* episode,
                            double* visitation, SignalCheck raised) {
    const FlushDenormals flush;
    Interrupts interrupts(raised);
    const Buffer<double> r = mdp.to_tiles(reward, -INFINITY), tiles = mdp.to_tiles(q, -INFINITY);
    const Progress progress =
        FQI_DISPATCH(path, iterate(mdp, how, r.get(), tiles.get(), interrupts));
    mdp.from_tiles(tiles.get(), q);
    if (episode) {
        FQI_DISPATCH(path, to_policy(mdp, mdp.all(), how.ent_wt, tiles.get()));
        FQI_DISPATCH(path, to_visitation(mdp, *episode, tiles.get(), interrupts));
        mdp.from_tiles(tiles.get(), visitation);
    }
    return progress;
}

inline void soft_policy(int path, const Transitions& mdp, const double* q, double ent_wt,
                        double* policy) {
    const FlushDenormals flush;
    const Buffer<double> tiles = mdp.to_tiles(q, -INFINITY);
    FQI_DISPATCH(path, to_policy(mdp, mdp.all(), ent_wt, tiles.get()));
    mdp.from_tiles(tiles.get(), policy);
}

inline void policy_visitation(int path, const Transitions& mdp, const Episode& episode,
                              const double* policy, double* visitation, SignalCheck raised) {
    const FlushDenormals flush;
    Interrupts interrupts(raised);
    const Buffer<double> tiles = mdp.to_tiles(policy, 0);
    FQI_DISPATCH(path, to_visitation(mdp, episode, tiles.get(), interrupts));
    mdp.from_tiles(tiles.get(), visitation);
}

}  // namespace fqi
