"""A binary tree of sums in one array, for drawing in proportion to priorities.

With L leaves, a power of two, node 1 is the root, node i has the children 2i and 2i + 1, and leaf j
is node L + j. The caller checks indices and values.
"""

from libc.stdint cimport int64_t


def assign(
    double[::1] tree not None,           # IN and OUT, (2L,)
    const int64_t[::1] leaves not None,  # IN, (B,); of a repeated one, the last value counts
    const double[::1] values not None,   # IN, (B,)
):
    """Set leaves. Each sum above them is added up afresh, so rounding errors never build up."""
    cdef int64_t i, node
    with nogil:
        for i in range(leaves.shape[0]):
            node = tree.shape[0] // 2 + leaves[i]
            tree[node] = values[i]
            while node > 1:
                node >>= 1
                tree[node] = tree[2 * node] + tree[2 * node + 1]


def find(
    const double[::1] tree not None,    # IN, (2L,), with a positive root
    const double[::1] masses not None,  # IN, (B,), from 0 to the root's sum
    int64_t[::1] leaves not None,       # OUT, (B,)
):
    """The leaves at which the running sum passes each mass. Rounding never picks an empty one."""
    cdef int64_t i, node, first_leaf = tree.shape[0] // 2
    cdef double mass
    with nogil:
        for i in range(masses.shape[0]):
            node, mass = 1, masses[i]
            while node < first_leaf:
                node *= 2
                if mass >= tree[node] and tree[node + 1] > 0:
                    mass -= tree[node]
                    node += 1
            leaves[i] = node - first_leaf
