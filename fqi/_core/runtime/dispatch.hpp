// Compiles the file named by FQI_KERNELS once per instruction set, each in a namespace of its own.
// FQI_DISPATCH(path, call) then makes the call in the right one. Only the code between the pragmas
// uses the wider instructions, so the extension loads on any CPU.
#include "runtime/runtime.hpp"

namespace fqi::baseline {  // SSE2 or NEON
constexpr int VECTOR_BYTES = 16, VECTOR_REGISTERS = 16;
#include FQI_KERNELS
}

#if defined(__x86_64__)

#define FQI_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define FQI_BEGIN_TARGET(isa) \
    FQI_PRAGMA(clang attribute push(__attribute__((target(isa))), apply_to = function))
#define FQI_END_TARGET FQI_PRAGMA(clang attribute pop)
#else
#define FQI_BEGIN_TARGET(isa) FQI_PRAGMA(GCC push_options) FQI_PRAGMA(GCC target(isa))
#define FQI_END_TARGET FQI_PRAGMA(GCC pop_options)
#endif

FQI_BEGIN_TARGET("avx2,fma")
namespace fqi::avx2 {
constexpr int VECTOR_BYTES = 32, VECTOR_REGISTERS = 16;
#include FQI_KERNELS
}
FQI_END_TARGET

FQI_BEGIN_TARGET(FQI_WIDEST_ISA)
namespace fqi::avx512 {
constexpr int VECTOR_BYTES = 64, VECTOR_REGISTERS = 32;
#include FQI_KERNELS
}
FQI_END_TARGET

#define FQI_DISPATCH(path, call) \
    ((path) == AVX512 ? avx512::call : (path) == AVX2 ? avx2::call : baseline::call)

#else
#define FQI_DISPATCH(path, call) ((void)(path), baseline::call)
#endif
