// Vectors of VECTOR_BYTES bytes, with exp and log. Compiled once per path: see dispatch.hpp.

#define FQI_INLINE static inline __attribute__((always_inline))

// A loop over a few vectors, unrolled so that they stay in registers.
#define FQI_EACH(j, count) _Pragma("GCC unroll 8") for (int j = 0; j < (count); ++j)

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef double Doubles __attribute__((vector_size(VECTOR_BYTES)));
typedef std::uint64_t Bits __attribute__((vector_size(VECTOR_BYTES)));
typedef float UnalignedFloats __attribute__((vector_size(VECTOR_BYTES), aligned(4)));
typedef double UnalignedDoubles __attribute__((vector_size(VECTOR_BYTES), aligned(8)));

constexpr int FLOAT_LANES = VECTOR_BYTES / 4, DOUBLE_LANES = VECTOR_BYTES / 8;

FQI_INLINE Floats load(const float* p) { return *reinterpret_cast<const UnalignedFloats*>(p); }
FQI_INLINE Doubles load(const double* p) { return *reinterpret_cast<const UnalignedDoubles*>(p); }
FQI_INLINE void store(float* p, Floats x) { *reinterpret_cast<UnalignedFloats*>(p) = x; }
FQI_INLINE void store(double* p, Doubles x) { *reinterpret_cast<UnalignedDoubles*>(p) = x; }

// By single loads: on many CPUs the gather instruction is slower.
FQI_INLINE Doubles gather(const double* x, const std::int32_t* index) {
    Doubles found = {};
    for (int lane = 0; lane < DOUBLE_LANES; ++lane) found[lane] = x[index[lane]];
    return found;
}

// Keeps NaN, as torch does.
FQI_INLINE Floats relu(Floats x) { return x < 0 ? Floats{} : x; }

FQI_INLINE Doubles splat(double x) { return x - Doubles{}; }

// The larger of each pair; `otherwise` where either is NaN.
FQI_INLINE Doubles larger(Doubles x, Doubles otherwise) { return x > otherwise ? x : otherwise; }

FQI_INLINE Doubles smaller(Doubles x, Doubles otherwise) { return x < otherwise ? x : otherwise; }

FQI_INLINE Doubles magnitude(Doubles x) { return (Doubles)((Bits)x & (~0ULL >> 1)); }

FQI_INLINE double largest_lane(Doubles x) {
    double largest = x[0];
    for (int lane = 1; lane < DOUBLE_LANES; ++lane) largest = x[lane] > largest ? x[lane] : largest;
    return largest;
}

constexpr double LN2 = 0.6931471805599453;

// The next two work on several vectors at once. Each result is a long chain of operations, and the
// CPU overlaps the chains only if they are interleaved.

// x ← exp(x) for x <= 0, to a few ulps; 0 below about -708, and for -inf or NaN.
// x = n ln 2 + r with |r| <= ln(2) / 2, and (exp(r) - 1) / r is Chebyshev's fit.
template <int N>
FQI_INLINE void exp_nonpositive(Doubles (&x)[N]) {
    constexpr double FIT[] = {
        2.5105217004720745e-08, 2.7626371065696354e-07, 2.7557255400206422e-06,
        2.480150431378554e-05, 0.00019841269874820627, 0.001388888893251478,
        0.008333333333326136, 0.041666666666573066, 0.1666666666666667,
        0.5000000000000006, 1.0, 1};
    constexpr double LN2_HIGH = 0x1.62e42feep-1, LN2_LOW = 0x1.a39ef35793c76p-33;
    constexpr double ROUNDER = 0x1.8p52;  // adding it leaves round(y) in the low bits
    Doubles rounded[N], r[N];
    FQI_EACH(j, N) {
        rounded[j] = x[j] * (1 / LN2) + ROUNDER;
        const Doubles n = rounded[j] - ROUNDER;
        r[j] = x[j] - n * LN2_HIGH - n * LN2_LOW;
    }
    FQI_EACH(j, N) x[j] = splat(FIT[0]);
#pragma GCC unroll 16
    for (int k = 1; k < 12; ++k) FQI_EACH(j, N) x[j] = x[j] * r[j] + FIT[k];
    FQI_EACH(j, N) {
        const Doubles scaled = (Doubles)((Bits)x[j] + ((Bits)rounded[j] << 52));
        x[j] = rounded[j] > ROUNDER - 1022 ? scaled : Doubles{};
    }
}

// x ← log(x) for finite x >= 1, to a few ulps. x = 2^n m with m in [1/√2, √2), and
// log m = 2 atanh(z) with z = (m - 1) / (m + 1). 2 atanh(z) / z is Chebyshev's fit in z².
template <int N>
FQI_INLINE void log_at_least_one(Doubles (&x)[N]) {
    constexpr double FIT[] = {0.14616449685043406, 0.15331721600556042, 0.18182889125261723,
                              0.2222221113479508,  0.28571428625975487, 0.39999999999899505,
                              0.666666666666667,   2};
    constexpr std::uint64_t HALF_ROOT2_BITS = 0x3fe6a09e667f3bcd;
    constexpr std::uint64_t TWO_TO_52_BITS = 0x4330000000000000;
    Doubles n[N], z[N], z2[N];
    FQI_EACH(j, N) {
        const Bits exponent = ((Bits)x[j] - HALF_ROOT2_BITS) >> 52;
        const Doubles m = (Doubles)((Bits)x[j] - (exponent << 52));
        n[j] = (Doubles)(exponent | TWO_TO_52_BITS) - 0x1p52;
        z[j] = (m - 1.0) / (m + 1.0), z2[j] = z[j] * z[j], x[j] = splat(FIT[0]);
    }
#pragma GCC unroll 16
    for (int k = 1; k < 8; ++k) FQI_EACH(j, N) x[j] = x[j] * z2[j] + FIT[k];
    FQI_EACH(j, N) x[j] = n[j] * LN2 + z[j] * x[j];
}
