// A linear layer with its bias, and a residual or a GEGLU. It packs the weight on the way, so no copy can go stale.
#pragma once

#include "team.h"
#include "tile.h"
#include "weights.h"

struct Linear {
  float* out;           // [rows][width]
  const float* x;       // [rows][depth]
  Weight weight;        // [width][depth]; if gated, the gates' rows follow
  const float* bias;    // or null
  const float* addend;  // like out, or null
  Size rows, width, depth, gated, in_bf16;
};

// A tile's rows stay in the first cache while it goes through the panels.
constexpr Size LONGEST_DEPTH = LANES == 16 ? 1280 : 320, TALLEST_BLOCK = LANES == 16 ? 1024 : 512, SHORTEST_BLOCK = 48;

// Each block of the depth is summed from zero and then added, which keeps more digits than one long sum.
struct DeepSums : Stored {
  METHOD Vector start(Size, int) const { return Vector{}; }

  // The packed panels lie in the second cache.
  METHOD void fetch(const Factors& factors, Size, int, Size step) const {
    UNROLLED for (int at = 0; at < 2 * PANEL; at += 16) __builtin_prefetch(factors.panel + (step + 4) * PANEL + at);
  }

  template <int HEIGHT>
  METHOD void finish(Size row, Vector (&held)[HEIGHT][VECTORS]) const {
    if (adds) UNROLLED for (int i = 0; i < HEIGHT; i++)
      UNROLLED for (int v = 0; v < VECTORS; v++) held[i][v] += Stored::start(row + i, v);
    Stored::finish(row, held);
  }
};

INLINE void fetch_for_finishing(const Linear& job, Size row, Size rows, Size column, Size columns) {
  for (Size i = 0; i < rows; i++)
    for (Size lane = 0; lane < columns; lane += 16) {
      __builtin_prefetch(job.out + (row + i) * job.width + column + lane, 1);
      if (job.addend) __builtin_prefetch(job.addend + (row + i) * job.width + column + lane);
    }
}

INLINE void finish_linear(const Linear& job, const float* sums, Size row, Size rows, Size column) {
  for (int v = 0; v < (job.gated ? VECTORS / 2 : VECTORS); v++, column += LANES) {
    Size count = job.width - column;
    Vector bias = job.bias ? load(job.bias + column, count) : Vector{};
    Vector gate_bias = job.bias && job.gated ? load(job.bias + job.width + column, count) : Vector{};
    for (Size i = 0; i < rows; i++) {
      Size at = (row + i) * job.width + column;
      Vector value = load(sums + i * PANEL + v * LANES) + bias;
      if (job.gated) value *= gelu(load(sums + i * PANEL + PANEL / 2 + v * LANES) + gate_bias);
      if (job.addend) value += load(job.addend + at, count);
      store(job.out + at, value, count);
    }
  }
}

// Depths count floats, and `words` what they take once packed. Only `LONGEST_DEPTH` shapes the sums, so neither the
// size of the cache nor the number of threads changes a bit of the result.
template <bool IN_PAIRS>
static Size run_linear(const Team& team, const Linear& job) {
  constexpr Size PER_WORD = IN_PAIRS ? 2 : 1;
  Size panel_width = job.gated ? PANEL / 2 : PANEL;
  Size depth_block = block_of(job.depth, PER_WORD * LONGEST_DEPTH, PER_WORD * LANES);
  Size most_words = rounded_up(parts(depth_block, PER_WORD), LANES);
  Size panels = parts(job.width, panel_width), room = floats_in_second_cache() * 2 / 5;
  // Each block of rows packs the weight again, so there are more only where threads would be idle.
  Size tallest = smaller(TALLEST_BLOCK, larger(SHORTEST_BLOCK, parts(job.rows, parts(4 * team.threads, panels))));
  Size row_block = block_of(job.rows, tallest, ROWS), row_blocks = parts(job.rows, row_block);
  Size most_panels = smaller(room / (PANEL * most_words), panels * row_blocks / (4 * team.threads));
  Size panel_block = block_of(panels, larger(1, most_panels), 1), panel_blocks = parts(panels, panel_block);
  Size panels_size = panel_block * PANEL * most_words, packed_size = panels_size + LANES * (most_words + depth_block);
  Size unfinished_size = (depth_block < job.depth ? row_block : ROWS) * panel_block * PANEL;

  return team.run(row_blocks * panel_blocks, packed_size + unfinished_size, [&](Size task, float* packed) {
    Size first_row = task / panel_blocks * row_block, last_row = smaller(job.rows, first_row + row_block);
    Size first_panel = task % panel_blocks * panel_block, count = smaller(panel_block, panels - first_panel);
    Size first_column = first_panel * panel_width, columns = smaller(count * panel_width, job.width - first_column);
    for (Size start = 0; start < job.depth; start += depth_block) {
      Size depth = smaller(depth_block, job.depth - start), words = parts(depth, PER_WORD);
      Size following = smaller(depth_block, job.depth - start - depth);
      float *pairs = packed + panels_size, *widened = pairs + LANES * most_words;
      auto as_words = [&](Floats from, Size rows) {
        if constexpr (IN_PAIRS) pair_rows(pairs, most_words, from.values, from.stride, rows, depth);
        return IN_PAIRS ? Floats{pairs, most_words} : from;
      };
      for (Size panel = 0; panel < count; panel++)
        for (Size lane = 0; lane < PANEL; lane += LANES) {
          Size column = first_column + panel * panel_width + lane % panel_width;
          Size rows = smaller(LANES, job.width - column), at = (column + lane / panel_width * job.width) * job.depth;
          Floats from = as_words(job.weight.read(at + start, job.depth, rows, depth, widened), rows);
          pack_transposed(packed + panel * PANEL * words + lane, PANEL, from.values, from.stride, rows, words);
        }
      auto upcoming = [&](Size column, bool is_there) {
        return job.weight.upcoming(column * job.depth + start + depth, job.depth, is_there ? columns : 0, following);
      };
      Upcoming next_values = upcoming(first_column, following);
      Upcoming next_gates = upcoming(job.width + first_column, following && job.gated);
      float* sums = packed + packed_size;
      for (Size row = first_row; row < last_row; row += ROWS) {
        Size rows = smaller(ROWS, last_row - row);
        const float* x = job.x + row * job.depth + start;
        Floats left = as_words({x, job.depth}, rows);
        Upcoming next_rows{x + ROWS * job.depth, job.depth, smaller(ROWS, last_row - row - ROWS), depth};
        bool is_near_the_end = last_row - row <= 8 * ROWS;
        if (depth == job.depth) sums = packed + packed_size;
        for (Size panel = 0; panel < count; panel++, sums += ROWS * PANEL) {
          Size column = first_column + panel * panel_width;
          if (!following) fetch_for_finishing(job, row, rows, column, panel_width);
          for (Size at = 0; depth < job.depth && at < ROWS * PANEL; at += 16)
            __builtin_prefetch(sums + ROWS * PANEL + at, 1);
          Upcoming& next_weights = next_values.rows > 0 ? next_values : next_gates;
          Upcoming& next = next_rows.rows <= 0 && is_near_the_end ? next_weights : next_rows;
          Factors factors{left.values, left.stride, packed + panel * PANEL * words, words};
          multiply<IN_PAIRS>(DeepSums{{sums, start > 0}}, factors, rows, next);
          if (!following) finish_linear(job, sums, row, rows, column);
        }
      }
    }
  });
}

extern "C" Size linear(const Team& team, const Linear& job) {
  return job.in_bf16 ? run_linear<HAS_PAIRS>(team, job) : run_linear<false>(team, job);
}
