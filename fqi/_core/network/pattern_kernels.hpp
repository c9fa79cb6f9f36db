// Finding a matrix's nonzero entries, and transposing. Compiled once per path: see dispatch.hpp.

typedef std::uint32_t HalfWords __attribute__((vector_size(VECTOR_BYTES)));

// Transposes a square of bits, by swapping the off-diagonal quarters of ever smaller squares.
template <int SIDE = CHUNK / 2>
FQI_INLINE void transpose_bits(Word* words) {
    constexpr Word LOW = ~Word(0) / ((Word(1) << SIDE) + 1);
    for (int block = 0; block < CHUNK; block += 2 * SIDE)
        for (int i = block; i < block + SIDE; ++i) {
            const Word differing = ((words[i] >> SIDE) ^ words[i + SIDE]) & LOW;
            words[i] ^= differing << SIDE, words[i + SIDE] ^= differing;
        }
    if constexpr (SIDE > 1) transpose_bits<SIDE / 2>(words);
}

// Bit i of words[j] says whether x[i][j] is nonzero, for N vectors of columns.
template <int N>
FQI_INLINE void mark_columns(Rows x, Index rows, Word* words) {
    constexpr Index HALF = CHUNK / 2;
    HalfWords low[N] = {}, high[N] = {};
    Index i = rows - 1;
    // A comparison that holds is -1.
    for (; i >= HALF; --i)
        FQI_EACH(j, N) high[j] += high[j] - (HalfWords)(load(x[i] + j * FLOAT_LANES) != 0);
    for (; i >= 0; --i)
        FQI_EACH(j, N) low[j] += low[j] - (HalfWords)(load(x[i] + j * FLOAT_LANES) != 0);
    FQI_EACH(j, N)
        for (int lane = 0; lane < FLOAT_LANES; ++lane)
            *words++ = Word(high[j][lane]) << HALF | low[j][lane];
}

inline void find_pattern(Rows x, Index rows, Index width, Pattern& pattern) {
    constexpr Index NARROW = 24;
    if (width <= NARROW) return;
    Word *by_column = pattern.by_column.get(), *by_row = pattern.by_row.get();
    Index done = 0, nonzeros = 0;
    for (; done + 3 * FLOAT_LANES < width; done += 4 * FLOAT_LANES)
        mark_columns<4>(x.from(0, done), rows, by_column + done);
    for (; done < width; done += FLOAT_LANES)
        mark_columns<1>(x.from(0, done), rows, by_column + done);
    std::fill(by_column + width, by_column + done, 0);  // an overflow leaves NaN in the padding
    for (Index j = 0; j < width; ++j) nonzeros += __builtin_popcountll(by_column[j]);
    pattern.density = double(nonzeros) / (rows * width);
    for (Index j = 0; j < width; j += CHUNK) {
        std::memcpy(by_row + j, by_column + j, CHUNK * sizeof(Word));
        transpose_bits(by_row + j);
    }
}

// In squares of four, which every path can shuffle. Both matrices have room for whole squares.
inline void transpose(Rows from, Index rows, Index columns, Rows to) {
    typedef float Four __attribute__((vector_size(16)));
    const auto at = [](Rows x, Index i, Index j) -> Four& { return *(Four*)(x[i] + j); };
    for (Index i = 0; i < rows; i += 4)
        for (Index j = 0; j < columns; j += 4) {
            const Four a = at(from, i, j), b = at(from, i + 1, j);
            const Four c = at(from, i + 2, j), d = at(from, i + 3, j);
            const Four ab = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
            const Four cd = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
            at(to, j, i) = Four{ab[0], ab[1], cd[0], cd[1]};
            at(to, j + 1, i) = Four{ab[2], ab[3], cd[2], cd[3]};
            at(to, j + 2, i) = Four{ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
            at(to, j + 3, i) = Four{ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
        }
}
