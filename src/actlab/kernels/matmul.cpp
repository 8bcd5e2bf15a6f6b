// Batched fp32 matrix products, blocked after Goto and van de Geijn, "Anatomy of high-performance matrix
// multiplication" (2008). Each element's terms are added in order, so no result depends on the blocks.
constexpr long ROWS = 264, DEPTH = 256;  // A block of A stays in the second cache, a panel of B in the first.

struct Block { const float* a; long a_row, a_step; float* c; long c_row, depth; bool add; };

// R rows by V vectors of C, held in registers.
template <int R, int V> INLINE void multiply(const Block& m, long row, const float* b, long b_row) {
  const float* a = m.a + row * m.a_row;
  float* c = m.c + row * m.c_row;
  const long a_row = m.a_row, a_step = m.a_step, c_row = m.c_row;
  Floats sums[R][V];
  UNROLLED for (int r = 0; r < R; r++) UNROLLED for (int v = 0; v < V; v++) {
    sums[r][v] = m.add ? load(c + r * c_row + v * LANES) : Floats{};
    __builtin_prefetch(c + (r + R) * c_row + v * LANES);
  }
  _Pragma("GCC unroll 2") for (long k = m.depth; k; k--, b += b_row, a += a_step)
    UNROLLED for (int r = 0; r < R; r++) UNROLLED for (int v = 0; v < V; v++)
      sums[r][v] = fused(all(a[r * a_row]), load(b + v * LANES), sums[r][v]);
  UNROLLED for (int r = 0; r < R; r++) UNROLLED for (int v = 0; v < V; v++)
    store(c + r * c_row + v * LANES, sums[r][v]);
}

// V vectors of columns, down all the rows of a block.
template <int V> static void columns(const Block& m, long rows, const float* b, long b_row) {
  alignas(64) float panel[DEPTH * V * LANES];
  for (long k = 0; k < m.depth; k++)
    UNROLLED for (int v = 0; v < V; v++) store(panel + (k * V + v) * LANES, load(b + k * b_row + v * LANES));
  long row = 0;
  if constexpr (V == 2)
    for (long k = 0; row + 6 <= rows && rows - row != 8; row += 6) {
      for (long end = least(k + 16, m.depth); k < end; k++) __builtin_prefetch(b + k * b_row + V * LANES, 0, 2);
      multiply<6, V>(m, row, panel, V * LANES);
    }
  for (; row + 4 <= rows; row += 4) multiply<4, V>(m, row, panel, V * LANES);
  for (; row < rows; row++) multiply<1, V>(m, row, panel, V * LANES);
}

#ifdef MATMUL
extern "C" int matmul(
  const float* a, long a_batch, long a_row, long a_step, const float* b, long b_batch, long b_row,
  float* c, long c_batch, long c_row, long batch, long rows, long cols, long depth, long threads
) {
  const long sharers = (threads + batch - 1) / batch;
  const long blocks = ((rows + ROWS - 1) / ROWS + sharers - 1) / sharers * sharers;
  const long height = ((rows + blocks - 1) / blocks + 11) / 12 * 12;
  return parallel(batch * blocks, [=](long task) {
    const long n = task / blocks, top = task % blocks * height, count = least(height, rows - top);
    alignas(64) float packed[DEPTH][ROWS];
    for (long k = 0; k < depth && count > 0; k += DEPTH) {
      const float* corner = a + n * a_batch + top * a_row + k * a_step;
      Block m = {corner, a_row, a_step, nullptr, c_row, least(DEPTH, depth - k), k > 0};
      if (a_row == 1 && a_step >= 128) {  // Lines so far apart would compete for a few places in the cache.
        for (long i = 0; i < m.depth; i++) __builtin_memcpy(packed[i], m.a + i * a_step, 4 * count);
        m.a = packed[0], m.a_step = ROWS;
      }
      for (long col = 0, vectors; col < cols; col += vectors * LANES) {
        const long left = (cols - col) / LANES;
        vectors = left > 3 ? 2 : left, m.c = c + n * c_batch + top * c_row + col;
        const auto run = vectors == 2 ? columns<2> : vectors == 3 ? columns<3> : columns<1>;
        run(m, count, b + n * b_batch + k * b_row + col, b_row);
      }
    }
  });
}
#endif
