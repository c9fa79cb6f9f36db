// The dynamic-programming kernels of one path: see each_path.hpp.
#include "vector.hpp"
#include "backup_kernels.hpp"
#include "chain_kernels.hpp"
#include "extent_kernels.hpp"
#include "rival_kernels.hpp"
#include "visitation_kernels.hpp"
