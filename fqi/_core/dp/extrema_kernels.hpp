// Minima and maxima, which no order of evaluation changes. Compiled per path: see dispatch.hpp.

// Of x - y. Padding is left out, as it would spoil the span.
inline Interval interval_of_difference(Range states, const double* x, const double* y) {
    Doubles low[2] = {splat(INFINITY), splat(INFINITY)}, high[2] = {-low[0], -low[0]};
    Index s = states.first;
    while (s + 2 * DOUBLE_LANES <= states.end)
        for (int j = 0; j < 2; ++j, s += DOUBLE_LANES) {
            const Doubles difference = load(x + s) - load(y + s);
            low[j] = smaller(difference, low[j]), high[j] = larger(difference, high[j]);
        }
    Interval interval = {-largest_lane(-smaller(low[0], low[1])),
                     largest_lane(larger(high[0], high[1]))};
    for (; s < states.end; ++s) interval.include({x[s] - y[s], x[s] - y[s]});
    return interval;
}

// inf if there is a NaN.
inline double largest_magnitude(Range range, const double* x) {
    Doubles largest = {};
    for (Index i = range.first; i < range.end; i += DOUBLE_LANES)
        largest = larger(smaller(magnitude(load(x + i)), splat(INFINITY)), largest);
    return largest_lane(largest);
}

// The largest finite magnitude.
inline double largest_finite(Range range, const double* x) {
    Doubles largest = {};
    for (Index i = range.first; i < range.end; i += DOUBLE_LANES) {
        const Doubles size = magnitude(load(x + i));
        largest = larger(size < splat(INFINITY) ? size : Doubles{}, largest);
    }
    return largest_lane(largest);
}
