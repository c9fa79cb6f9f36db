// C = AB for small float32 matrices, with the step that follows it done while C is in registers.
// Compiled once per path: see each_path.hpp.

enum class Then {
    STORE,
    RELU,
    MASK,  // zero where `mask` <= 0: the gradient of a ReLU whose output is `mask`
    ADD,   // to what C holds
};

struct Product {
    const float* a;  // A[i, k] is a[i * a_row + k * a_depth], so a transpose costs nothing
    Index a_row, a_depth;
    const float* b;
    Index b_row;
    float* c;
    Index c_row;
    Index rows, depth, columns;  // `columns` is a whole number of vectors
    const float* mask = nullptr;
    Index mask_row = 0;
};

// The tile of C that fits in registers beside one row of B and one element of A.
constexpr int TILE_ROWS = 6, TILE_VECTORS = VECTOR_REGISTERS / 8;

// Not inlined: among its callers' variables, the strides would lose their registers.
template <Then THEN, int ROWS, int VECTORS>
__attribute__((noinline)) void multiply_tile(const Product& p, Index row, Index column) {
    const float *a = p.a + row * p.a_row, *b = p.b + column;
    Floats sum[ROWS][VECTORS] = {};
#pragma GCC unroll 2
    for (Index k = 0; k < p.depth; ++k, a += p.a_depth, b += p.b_row) {
#pragma GCC unroll 8
        for (int i = 0; i < ROWS; ++i)
#pragma GCC unroll 8
            for (int j = 0; j < VECTORS; ++j)
                sum[i][j] += a[i * p.a_row] * load(b + j * FLOAT_LANES);
    }
    const Index c_row = p.c_row, mask_row = p.mask_row;
    float* c = p.c + row * c_row + column;
    const float* mask = THEN == Then::MASK ? p.mask + row * mask_row + column : nullptr;
#pragma GCC unroll 8
    for (int i = 0; i < ROWS; ++i)
#pragma GCC unroll 8
        for (int j = 0; j < VECTORS; ++j) {
            float* out = c + i * c_row + j * FLOAT_LANES;
            Floats x = sum[i][j];
            if constexpr (THEN == Then::RELU) x = x < 0 ? Floats{} : x;  // keeps NaN, as torch does
            if constexpr (THEN == Then::MASK)
                x = load(mask + i * mask_row + j * FLOAT_LANES) > 0 ? x : Floats{};
            if constexpr (THEN == Then::ADD) x += load(out);
            store(out, x);
        }
}

template <Then THEN, int VECTORS, int ROWS = TILE_ROWS>
inline void multiply_strip(const Product& p, Index row, Index column) {
    for (; row + ROWS <= p.rows; row += ROWS) multiply_tile<THEN, ROWS, VECTORS>(p, row, column);
    if constexpr (ROWS > 1)
        if (row < p.rows) multiply_strip<THEN, VECTORS, ROWS - 1>(p, row, column);
}

template <Then THEN, int VECTORS = TILE_VECTORS>
inline void multiply(const Product& p, Index column = 0) {
    for (; column + VECTORS * FLOAT_LANES <= p.columns; column += VECTORS * FLOAT_LANES)
        multiply_strip<THEN, VECTORS>(p, 0, column);
    if constexpr (VECTORS > 1)
        if (column < p.columns) multiply<THEN, VECTORS / 2>(p, column);
}
