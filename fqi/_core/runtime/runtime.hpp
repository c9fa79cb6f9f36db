// What every kernel needs, whatever its instruction set: memory, the floating-point mode, Ctrl-C.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <stdexcept>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif
#if defined(__linux__)
#include <sys/mman.h>
#endif

// tests/core/test_builds.py overrides this, to run the widest kernels on a narrower CPU.
#ifndef FQI_WIDEST_ISA
#define FQI_WIDEST_ISA "avx512f"
#endif

namespace fqi {

using Index = std::int64_t;

// From `first` up to `end`.
struct Range {
    Index first, end;
};

enum Path { BASELINE, AVX2, AVX512 };

inline Path widest_path() {
#if defined(__x86_64__)
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return __builtin_cpu_supports(FQI_WIDEST_ISA) ? AVX512 : AVX2;
#endif
    return BASELINE;
}

constexpr Index round_up(Index n, Index multiple) {
    return (n + multiple - 1) / multiple * multiple;
}

// They save a large array most of its page faults, and random reads most of their TLB misses.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#if defined(MADV_HUGEPAGE)
    constexpr Index HUGE_PAGE = 1 << 21;
    const Index skipped = -reinterpret_cast<std::uintptr_t>(data) % HUGE_PAGE;
    if (bytes >= skipped + HUGE_PAGE)
        madvise(static_cast<char*>(data) + skipped, bytes - skipped, MADV_HUGEPAGE);
#endif
}

// A zero-filled array that starts on a cache line.
template <class T>
class Buffer {
public:
    Buffer() = default;
    explicit Buffer(Index size) : data_(static_cast<T*>(::operator new(size * sizeof(T), LINE))) {
        prefer_huge_pages(data_.get(), size * sizeof(T));
        std::memset(data_.get(), 0, size * sizeof(T));
    }
    T* get() const { return data_.get(); }
    T& operator[](Index i) const { return data_.get()[i]; }

private:
    static constexpr std::align_val_t LINE{64};
    struct Free {
        void operator()(T* data) const { ::operator delete(data, LINE); }
    };
    std::unique_ptr<T, Free> data_;
};

// Adam's moments and the tails of a visitation decay into denormals, on which some CPUs are a
// hundred times slower. This flushes them to zero, and restores the caller's mode afterwards.
class FlushDenormals {
public:
    FlushDenormals() : saved_(read()) {
        if (~saved_ & FLUSH) write(saved_ | FLUSH);
    }
    ~FlushDenormals() {
        if (~saved_ & FLUSH) write(saved_);
    }

private:
    std::uint64_t saved_;
#if defined(__x86_64__)
    static constexpr std::uint64_t FLUSH = 0x8040;  // MXCSR: flush-to-zero, denormals-are-zero
    static std::uint64_t read() { return _mm_getcsr(); }
    static void write(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
    static constexpr std::uint64_t FLUSH = 1 << 24;  // FPCR: flush-to-zero
    static std::uint64_t read() {
        std::uint64_t mode;
        asm volatile("mrs %0, fpcr" : "=r"(mode));
        return mode;
    }
    static void write(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
    static constexpr std::uint64_t FLUSH = 0;
    static std::uint64_t read() { return 0; }
    static void write(std::uint64_t) {}
#endif
};

// Runs Python's signal handlers, and is true if one of them raised.
using SignalCheck = int (*)();

// Lets Ctrl-C into a loop that runs without the GIL, by checking after a fixed amount of work.
class Interrupts {
public:
    explicit Interrupts(SignalCheck raised) : raised_(raised) {}

    void after(Index multiplications) {
        work_ += multiplications + LOOP_OVERHEAD;
        if (work_ < PERIOD) return;
        work_ = 0;
        // Cython drops this exception in favour of the Python one that is pending.
        if (raised_()) throw std::runtime_error("interrupted");
    }

private:
    static constexpr Index PERIOD = 100'000'000, LOOP_OVERHEAD = 100;
    SignalCheck raised_;
    Index work_ = 0;
};

}  // namespace fqi
