// Vectors of VECTOR_BYTES bytes, with exp and log. Compiled once per path: see each_path.hpp.

#define FQI_INLINE static inline __attribute__((always_inline))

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

// exp(x) for x <= 0, to a few ulps; 0 below -708, and for -inf.
// x = n ln 2 + r with |r| <= ln(2) / 2, and exp(r) by its Taylor series up to r^12.
FQI_INLINE Doubles exp_nonpositive(Doubles x) {
    constexpr double LN2_HIGH = 0x1.62e42feep-1, LN2_LOW = 0x1.a39ef35793c76p-33;
    constexpr double ROUNDER = 0x1.8p52;  // adding it leaves round(y) in the low bits
    const Doubles rounded = x * (1 / LN2) + ROUNDER, n = rounded - ROUNDER;
    const Doubles r = x - n * LN2_HIGH - n * LN2_LOW, r2 = r * r;
    // Two chains, in the even and the odd powers, halve the latency.
    Doubles even = r2 * (1.0 / 479001600) + 1.0 / 3628800;
    Doubles odd = r2 * (1.0 / 39916800) + 1.0 / 362880;
    even = even * r2 + 1.0 / 40320, odd = odd * r2 + 1.0 / 5040;
    even = even * r2 + 1.0 / 720, odd = odd * r2 + 1.0 / 120;
    even = even * r2 + 1.0 / 24, odd = odd * r2 + 1.0 / 6;
    even = even * r2 + 1.0 / 2, odd = odd * r2 + 1.0;
    even = even * r2 + 1.0;
    const Doubles scaled = (Doubles)((Bits)(odd * r + even) + ((Bits)rounded << 52));
    return x > -708.0 ? scaled : Doubles{};
}

// log(x) for finite x >= 1, to a few ulps.
// x = 2^n m with m in [1/√2, √2), and log m = 2 atanh(z) with z = (m - 1) / (m + 1).
FQI_INLINE Doubles log_at_least_one(Doubles x) {
    constexpr std::uint64_t HALF_ROOT2_BITS = 0x3fe6a09e667f3bcd;
    constexpr std::uint64_t TWO_TO_52_BITS = 0x4330000000000000;
    const Bits exponent = ((Bits)x - HALF_ROOT2_BITS) >> 52;
    const Doubles n = (Doubles)(exponent | TWO_TO_52_BITS) - 0x1p52;
    const Doubles m = (Doubles)((Bits)x - (exponent << 52));
    const Doubles z = (m - 1.0) / (m + 1.0), z2 = z * z, z4 = z2 * z2;
    Doubles even = z4 * (2.0 / 17) + 2.0 / 13, odd = z4 * (2.0 / 19) + 2.0 / 15;
    even = even * z4 + 2.0 / 9, odd = odd * z4 + 2.0 / 11;
    even = even * z4 + 2.0 / 5, odd = odd * z4 + 2.0 / 7;
    even = even * z4 + 2.0, odd = odd * z4 + 2.0 / 3;
    return n * LN2 + z * (odd * z2 + even);
}
