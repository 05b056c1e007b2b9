// A linear layer on bytes. It rounds the weight on the way, so there is no copy to hold, and none can go stale.
#pragma once

#include "bytes.h"
#include "linear.h"
#include "weights.h"

// For each tile of rows, and in that for each chunk of the depth.
struct TokenChunk {
  float words[ROWS][CHUNK_WORDS], scales[ROWS];
};

struct Tokens {
  float* out;      // TokenChunks
  const float* x;  // [rows][depth]
  Size rows, depth, room;
};

constexpr Size LONGEST_BYTE_DEPTH = 1024, TALLEST_BYTE_BLOCK = 2048;

// The values of a token that share a scale, and are summed as integers.
INLINE Size span_of(Size depth) { return IN_SHORTS ? CHUNK : group_of(depth); }

extern "C" Size int8_tokens(const Team& team, const Tokens& job) {
  Size chunks = job.depth / CHUNK, tiles = parts(job.rows, ROWS), group = group_of(job.depth), span = span_of(job.depth);
  if (Size(tiles * chunks * sizeof(TokenChunk) / sizeof(float)) > job.room) __builtin_trap();
  Size block = parts(8 * 1024, job.depth);
  return team.run(parts(tiles, block), job.depth, [&](Size task, float* rotated) {
    for (Size row = task * block * ROWS; row < smaller(tiles, (task + 1) * block) * ROWS; row++) {
      rotate(rotated, job.x + smaller(row, job.rows - 1) * job.depth, job.depth, group);
      TokenChunk* chunk = (TokenChunk*)job.out + row / ROWS * chunks;
      for (Size start = 0; start < job.depth; start += span) {
        float scale = scale_of(rotated + start, span);
        for (Size at = start; at < start + span; at += CHUNK, chunk++) {
          round_chunk(chunk->words[row % ROWS], rotated + at, scale, LARGEST_BYTE);
          chunk->scales[row % ROWS] = scale;
        }
      }
    }
  });
}

// A panel has a line of the outputs' scales. Then for each span it has the sums to start from, which take the
// tokens' offset out again, and the weights' words.
INLINE Size lines_in_a_panel(Size depth, Size span) { return 1 + depth / span + depth / 4; }

// Fills one vector of each line. `spare` has room for `depth` * (2 + LANES / 4) floats.
static void round_weights(float* panel, const Linear& job, Size at, Size rows, Size depth, float* spare) {
  Size group = group_of(job.depth), span = span_of(job.depth), words = depth / 4;
  float *rotated = spare + depth, *rounded = rotated + depth;
  if (rows < LANES) memset(rounded, 0, LANES * words * sizeof(float)), store(panel, Vector{});
  for (Size row = 0; row < rows; row++, at += job.depth) {
    rotate(rotated, job.weight.read(at, 0, 1, depth, spare).values, depth, group);
    float scale = scale_of(rotated, depth);
    Upcoming next = job.weight.upcoming(at + job.depth, 0, 1, depth);
    for (Size column = 0; column < depth; column += CHUNK) {
      round_chunk(rounded + row * words + column / 4, rotated + column, scale, 0);
      for (int line = 0; line < CHUNK / 16 && next.rows > 0; line++) next.fetch_a_line();
    }
    panel[row] = scale / group;
  }
  Words offsets = Words{} + LARGEST_BYTE * 0x01010101u;
  for (Size start = 0; start < words; start += span / 4) {
    float* first = panel += PANEL;
    pack_transposed(first + PANEL, PANEL, rounded + start, words, LANES, span / 4);
    Words sums{};
    for (Size word = 0; word < span / 4; word++) sums = plus_quads(sums, offsets, (Words)load(panel += PANEL));
    store(first, IN_SHORTS ? (Vector) - (Shorts)sums : (Vector)-sums);
  }
}

// Sets or adds to `sums`, which is [ROWS][PANEL].
static __attribute__((noinline)) void multiply_bytes(float* sums, bool adds, const TokenChunk* chunk, const float* panel,
                                                     Size depth, Size span, Upcoming& upcoming) {
  const float* output_scales = panel;
  Vector totals[ROWS][VECTORS] = {};
  Upcoming next = upcoming;
  const Size chunks_in_a_span = IN_SHORTS ? 1 : span / CHUNK;
  for (const TokenChunk* end = chunk + depth / CHUNK; chunk < end;) {
    if (next.rows > 0) next.fetch_a_line(), next.fetch_a_line();
    Words held[ROWS][VECTORS];
    panel += PANEL;
    UNROLLED for (int i = 0; i < ROWS * VECTORS; i++) held[i / VECTORS][i % VECTORS] = (Words)load(panel + i % VECTORS * LANES);
    for (const TokenChunk* last = chunk + chunks_in_a_span; chunk < last; chunk++)
      UNROLLED for (int word = 0; word < CHUNK_WORDS; word++) {
        Words right[VECTORS];
        panel += PANEL;
        UNROLLED for (int v = 0; v < VECTORS; v++) right[v] = (Words)in_a_register(load(panel + v * LANES));
        UNROLLED for (int row = 0; row < ROWS; row++) {
          Words left = (Words)in_a_register(splat(chunk->words[row][word]));  // a float's needs no port
          // In this order, or the compiler regroups the additions and runs out of registers.
          UNROLLED for (int v = 0; v < VECTORS; v++) {
            held[row][v] = plus_quads(held[row][v], left, right[v]);
            asm volatile("" : "+v"(held[row][v]));
          }
        }
      }
    UNROLLED for (int row = 0; row < ROWS; row++)
      UNROLLED for (int v = 0; v < VECTORS; v++) totals[row][v] += as_floats(held[row][v]) * chunk[-1].scales[row];
    asm volatile("" : : "r"(totals) : "memory");  // they stay in memory, since no register is left
  }
  upcoming = next;
  UNROLLED for (int i = 0; i < ROWS * VECTORS; i++) {
    Vector total = totals[i / VECTORS][i % VECTORS] * load(output_scales + i % VECTORS * LANES);
    store(sums + i * LANES, adds ? total + load(sums + i * LANES) : total);
  }
}

// Its `x` is what `int8_tokens` made. Only `LONGEST_BYTE_DEPTH` shapes the scales and the sums, so neither the size of
// the cache nor the number of threads changes a bit of the result.
extern "C" Size int8_linear(const Team& team, const Linear& job) {
  Size panel_width = job.gated ? PANEL / 2 : PANEL, panels = parts(job.width, panel_width), span = span_of(job.depth);
  Size depth_block = block_of(job.depth, LONGEST_BYTE_DEPTH, group_of(job.depth));
  Size panel_size = PANEL * lines_in_a_panel(depth_block, span), room = floats_in_second_cache() * 2 / 5;
  Size tallest = smaller(TALLEST_BYTE_BLOCK, larger(SHORTEST_BLOCK, parts(job.rows, parts(4 * team.threads, panels))));
  Size row_block = block_of(job.rows, tallest, ROWS), row_blocks = parts(job.rows, row_block);
  Size most_panels = smaller(room / panel_size, panels * row_blocks / (4 * team.threads));
  Size panel_block = block_of(panels, larger(1, most_panels), 1), panel_blocks = parts(panels, panel_block);
  Size panels_size = panel_block * panel_size, packed_size = panels_size + depth_block * (2 + LANES / 4);
  Size unfinished_size = (depth_block < job.depth ? row_block : ROWS) * panel_block * PANEL;
  constexpr Size CHUNK_SIZE = sizeof(TokenChunk) / sizeof(float);

  return team.run(row_blocks * panel_blocks, packed_size + unfinished_size, [&](Size task, float* packed) {
    Size first_row = task / panel_blocks * row_block, last_row = smaller(job.rows, first_row + row_block);
    Size first_panel = task % panel_blocks * panel_block, count = smaller(panel_block, panels - first_panel);
    for (Size start = 0, chunks = job.depth / CHUNK; start < job.depth; start += depth_block) {
      Size depth = smaller(depth_block, job.depth - start);
      bool is_last = start + depth == job.depth;
      for (Size panel = 0; panel < count; panel++)
        for (Size lane = 0; lane < PANEL; lane += LANES) {
          Size column = (first_panel + panel) * panel_width + lane % panel_width;
          Size rows = smaller(LANES, job.width - column), at = (column + lane / panel_width * job.width) * job.depth;
          round_weights(packed + panel * panel_size + lane, job, at + start, rows, depth, packed + panels_size);
        }
      float* sums = packed + packed_size;
      for (Size row = first_row; row < last_row; row += ROWS) {
        Size rows = smaller(ROWS, last_row - row);
        const TokenChunk* tile = (const TokenChunk*)job.x + row / ROWS * chunks + start / CHUNK;
        Upcoming next_tile{(const float*)(tile + chunks), 0, row + ROWS < last_row, depth / CHUNK * CHUNK_SIZE};
        if (depth == job.depth) sums = packed + packed_size;
        for (Size panel = 0; panel < count; panel++, sums += ROWS * PANEL) {
          Size column = (first_panel + panel) * panel_width;
          if (is_last) fetch_for_finishing(job, row, rows, column, panel_width);
          for (Size at = 0; depth < job.depth && at < ROWS * PANEL; at += 16) __builtin_prefetch(sums + at, 1);
          multiply_bytes(sums, start > 0, tile, packed + panel * panel_size, depth, span, next_tile);
          if (is_last) finish_linear(job, sums, row, rows, column);
        }
      }
    }
  });
}
