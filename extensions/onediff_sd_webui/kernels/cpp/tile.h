// The one loop in which nearly all the time is spent: a few rows of a matrix, times a packed panel of another.
#pragma once

#include <cpuid.h>

#include "pairs.h"

constexpr int ROWS = 6;
constexpr int VECTORS = LANES == 16 ? 4 : 2;  // as many sums as the registers hold
constexpr int PANEL = VECTORS * LANES;

// Of one core. Asking takes a virtual machine many microseconds, so it is done once.
static Size floats_in_second_cache() {
  static Size known;
  Size floats = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (floats) return floats;
  unsigned unused, about = 0;
  __get_cpuid(0x80000006, &unused, &unused, &about, &unused);
  floats = smaller(larger(about >> 16, 256), 2048) * 256;  // from kB
  __atomic_store_n(&known, floats, __ATOMIC_RELAXED);
  return floats;
}

// Rows of memory that will be packed next, fetched a line at a time while the arithmetic goes on.
struct Upcoming {
  const float* row = nullptr;
  Size stride = 0, rows = 0, length = 0, done = 0;

  METHOD void fetch_a_line() {
    __builtin_prefetch(row + done, 0, 2);
    done += 16;
    if (done >= length) done = 0, row += stride, rows--;
  }
};

struct Factors {
  const float* left;  // [rows][depth]
  Size row_stride;
  const float* panel;  // [depth][PANEL]
  Size depth;
};

// Says what a tile's sums start from, what to fetch on every other step of the depth, and what becomes of the sums
// while they are still in registers.
struct Stored {
  static constexpr bool ONE_TILE_TO_A_CALL = false;

  float* sums;  // [rows][PANEL]
  bool adds;

  METHOD Vector start(Size row, int v) const { return adds ? load(sums + row * PANEL + v * LANES) : Vector{}; }

  METHOD void fetch(const Factors&, Size, int, Size) const {}

  template <int HEIGHT>
  METHOD void finish(Size row, const Vector (&held)[HEIGHT][VECTORS]) const {
    float* to = sums + row * PANEL;
    UNROLLED for (int i = 0; i < HEIGHT * VECTORS; i++) store(to + i * LANES, held[i / VECTORS][i % VECTORS]);
  }
};

template <int HEIGHT, bool IN_PAIRS>
INLINE void add_products(Vector (&held)[HEIGHT][VECTORS], const float* left, Size row_stride, const float* panel) {
  Vector right[VECTORS];
  UNROLLED for (int v = 0; v < VECTORS; v++) right[v] = in_a_register(load(panel + v * LANES));
  UNROLLED for (int row = 0; row < HEIGHT; row++) {
    Vector factor = IN_PAIRS ? splat_bits(left + row * row_stride) : splat(left[row * row_stride]);
    UNROLLED for (int v = 0; v < VECTORS; v++) held[row][v] = plus_products<IN_PAIRS>(held[row][v], factor, right[v]);
  }
}

template <int HEIGHT, bool IN_PAIRS, typename Sums>
INLINE void multiply_tile(const Sums& sums, const Factors& factors, Size row, Upcoming& upcoming) {
  const Size row_stride = factors.row_stride, paired = factors.depth & ~1;
  Vector held[HEIGHT][VECTORS];
  UNROLLED for (int i = 0; i < HEIGHT; i++)
    UNROLLED for (int v = 0; v < VECTORS; v++) held[i][v] = sums.start(row + i, v);
  const float *left = factors.left + row * row_stride, *panel = factors.panel;
  Size step = 0;
  auto add_one = [&]() __attribute__((always_inline)) {
    add_products<HEIGHT, IN_PAIRS>(held, left, row_stride, panel);
    left++, panel += PANEL;
  };
  if (upcoming.rows > 0) {
    Upcoming next = upcoming;
    for (; step < paired && next.rows > 0; step += 2)
      next.fetch_a_line(), sums.fetch(factors, row, HEIGHT, step), add_one(), add_one();
    upcoming = next;
  }
  for (; step < paired; step += 2) sums.fetch(factors, row, HEIGHT, step), add_one(), add_one();
  if (step < factors.depth) add_one();
  sums.finish(row, held);
}

template <int HEIGHT, bool IN_PAIRS, typename Sums>
static __attribute__((noinline)) void multiply_tiles(const Sums& sums, const Factors& factors, Size row, Size end,
                                                     Upcoming& upcoming) {
  if constexpr (Sums::ONE_TILE_TO_A_CALL || HEIGHT < ROWS) {
    multiply_tile<HEIGHT, IN_PAIRS>(sums, factors, row, upcoming);
  } else {
    const Sums own_sums = sums;
    const Factors own_factors = factors;
    for (; row < end; row += HEIGHT) multiply_tile<HEIGHT, IN_PAIRS>(own_sums, own_factors, row, upcoming);
  }
}

template <bool IN_PAIRS = false, typename Sums>
static void multiply(const Sums& sums, const Factors& factors, Size rows, Upcoming& upcoming) {
  static constexpr decltype(&multiply_tiles<1, IN_PAIRS, Sums>) BY_HEIGHT[] = {
      multiply_tiles<1, IN_PAIRS>, multiply_tiles<2, IN_PAIRS>, multiply_tiles<3, IN_PAIRS>,
      multiply_tiles<4, IN_PAIRS>, multiply_tiles<5, IN_PAIRS>, multiply_tiles<6, IN_PAIRS>};
  Size row = Sums::ONE_TILE_TO_A_CALL || rows < 2 * ROWS ? 0 : (rows / ROWS - (rows % ROWS > 0)) * ROWS;
  if (row) multiply_tiles<ROWS, IN_PAIRS>(sums, factors, 0, row, upcoming);
  for (Size height; row < rows; row += height) {
    Size left = rows - row;
    height = left > ROWS && left < 2 * ROWS ? left / 2 : smaller(left, ROWS);  // a thin last one would be slow
    BY_HEIGHT[height - 1](sums, factors, row, row + height, upcoming);
  }
}

// For rows that lie one after another in the second cache.
struct InOrder : Stored {
  METHOD void fetch(const Factors& factors, Size row, int height, Size step) const {
    __builtin_prefetch(factors.left + (row + 2 * ROWS) * factors.row_stride + step * height);
  }
};
