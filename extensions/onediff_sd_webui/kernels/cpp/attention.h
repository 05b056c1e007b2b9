// Attention with a running softmax. Each lane is a query, so no head size wastes one and no sum crosses lanes.
#pragma once

#include "team.h"
#include "tile.h"

struct Heads {
  const float* values;
  Size batch_stride, head_stride, token_stride;

  const float* at(Size image, Size head, Size token) const {
    return values + image * batch_stride + head * head_stride + token * token_stride;
  }
};

struct Attention {
  float* out;  // [batch][queries][heads][value_size]
  Heads q, k, v;
  Size batch, heads, queries, keys, key_size, value_size;
  double scale;
};

constexpr Size MOST_KEYS = LANES == 16 ? 84 : 168;  // their scores stay in the first cache

// Turns scores into weights, and shrinks what was summed under a smaller maximum.
static __attribute__((noinline)) void soften(float* scores, Size keys, float* sums, Size value_size, float* maxima,
                                             float* totals) {
  Vector highest[VECTORS], shrink[VECTORS], total[VECTORS];
  UNROLLED for (int v = 0; v < VECTORS; v++) highest[v] = load(maxima + v * LANES), total[v] = Vector{};
  for (float* row = scores; row < scores + keys * PANEL; row += PANEL)
    UNROLLED for (int v = 0; v < VECTORS; v++) highest[v] = larger(load(row + v * LANES), highest[v]);
  for (float* row = scores; row < scores + keys * PANEL; row += PANEL)
    UNROLLED for (int v = 0; v < VECTORS; v++) {
      Vector weight = two_to_the(load(row + v * LANES) - highest[v]);
      total[v] += weight;
      store(row + v * LANES, weight);
    }
  UNROLLED for (int v = 0; v < VECTORS; v++) {
    shrink[v] = two_to_the(load(maxima + v * LANES) - highest[v]);
    store(totals + v * LANES, load(totals + v * LANES) * shrink[v] + total[v]);
    store(maxima + v * LANES, highest[v]);
  }
  for (float* row = sums; row < sums + value_size * PANEL; row += PANEL)
    UNROLLED for (int v = 0; v < VECTORS; v++) store(row + v * LANES, load(row + v * LANES) * shrink[v]);
}

// Weighs scores against the maxima so far, in one pass. That is as exact, unless a score is far above its maximum.
struct Weighed {
  // In a loop, the compiler would keep what `finish` needs in the registers that the sums need.
  static constexpr bool ONE_TILE_TO_A_CALL = true;

  float* weights;
  const float* maxima;
  float* totals;  // of these weights alone

  METHOD Vector start(Size, int v) const { return -load(maxima + v * LANES); }

  METHOD void fetch(const Factors& factors, Size row, int height, Size step) const {
    InOrder{}.fetch(factors, row, height, step);
  }

  template <int HEIGHT>
  METHOD void finish(Size row, const Vector (&held)[HEIGHT][VECTORS]) const {
    float *to = weights + row * PANEL, *sums = totals;
    UNROLLED for (int v = 0; v < VECTORS; v++) {
      Vector total = load(sums + v * LANES);
      UNROLLED for (int i = 0; i < HEIGHT; i++) {
        Vector weight = two_to_the(held[i][v]);
        store(to + i * PANEL + v * LANES, weight);
        total += weight;
      }
      store(sums + v * LANES, total);
    }
  }
};

// False, with `totals` unchanged, if the maxima must rise.
static bool weigh(float* weights, const Factors& scores, Size keys, const float* maxima, float* totals,
                  Upcoming& next) {
  constexpr float HEAVIEST = 1 << 16;
  alignas(64) float added[PANEL] = {};
  multiply(Weighed{weights, maxima, added}, scores, keys, next);
  int too_heavy = 0;
  for (int lane = 0; lane < PANEL; lane++) too_heavy |= added[lane] > HEAVIEST;
  if (too_heavy) return false;
  for (int lane = 0; lane < PANEL; lane++) totals[lane] += added[lane];
  return true;
}

static void gather_rows(float* to, Size to_stride, const float* from, Size stride, Size rows, Size length) {
  for (Size row = 0; row < rows; row++) memcpy(to + row * to_stride, from + row * stride, length * sizeof(float));
}

static void write_attended(float* to, Size stride, Size queries, const float* sums, Size size, const float* totals) {
  for (Size lane = 0; lane < smaller(PANEL, queries); lane += LANES) {
    Vector share = 1 / load(totals + lane);
    for (Size start = 0; start < size; start += LANES) {
      Vector square[LANES];
      for (int i = 0; i < LANES; i++)
        square[i] = start + i < size ? load(sums + (start + i) * PANEL + lane) * share : Vector{};
      transpose(square);
      for (Size i = 0; i < smaller(LANES, queries - lane); i++)
        store(to + (lane + i) * stride + start, square[i], size - start);
    }
  }
}

extern "C" Size attention(const Team& team, const Attention& job) {
  Size key_size = job.key_size, value_size = job.value_size, key_block = block_of(job.keys, MOST_KEYS, ROWS);
  Size value_stride = rounded_up(key_block, LANES);
  Size state_size = (key_size + value_size + 2) * PANEL, panels = parts(job.queries, PANEL);
  Size in_the_cache = larger(2, floats_in_second_cache() / 3 / state_size);
  Size for_all_threads = larger(1, panels * job.batch * job.heads / (4 * team.threads));
  Size panel_block = block_of(panels, smaller(in_the_cache, for_all_threads), 1), blocks = parts(panels, panel_block);
  Size scratch = panel_block * state_size + key_block * (PANEL + key_size) + value_size * value_stride;

  return team.run(job.batch * job.heads * blocks, scratch, [&](Size task, float* states) {
    float *scores = states + panel_block * state_size, *keys = scores + key_block * PANEL;
    float* values = keys + key_block * key_size;
    Size image = task / blocks / job.heads, head = task / blocks % job.heads, first = task % blocks * panel_block;
    Size count = smaller(panel_block, panels - first);
    struct State {
      float *queries, *sums, *totals, *maxima;
    };
    auto state_of = [&](Size panel) {
      float* sums = states + panel * state_size + key_size * PANEL;
      return State{sums - key_size * PANEL, sums, sums + value_size * PANEL, sums + (value_size + 1) * PANEL};
    };
    for (Size panel = 0; panel < count; panel++) {
      State state = state_of(panel);
      for (Size lane = 0, query = (first + panel) * PANEL; lane < PANEL; lane += LANES, query += LANES) {
        const float* rows = job.q.at(image, head, query);
        pack_transposed(state.queries + lane, PANEL, rows, job.q.token_stride, job.queries - query, key_size);
        store(state.maxima + lane, splat(-__FLT_MAX__));
      }
      for (float* at = state.queries; at < state.sums; at += LANES) store(at, load(at) * float(job.scale * LOG2_E));
      memset(state.sums, 0, (value_size + 1) * PANEL * sizeof(float));
    }
    for (Size start = 0; start < job.keys; start += key_block) {
      Size length = smaller(key_block, job.keys - start), following = smaller(key_block, job.keys - start - length);
      gather_rows(keys, key_size, job.k.at(image, head, start), job.k.token_stride, length, key_size);
      for (Size key = 0; key < length; key += LANES) {
        const float* rows = job.v.at(image, head, start + key);
        pack_transposed(values + key, value_stride, rows, job.v.token_stride, length - key, value_size);
      }
      Upcoming next_keys{job.k.at(image, head, start + length), job.k.token_stride, following, key_size + 15};
      Upcoming next_values{job.v.at(image, head, start + length), job.v.token_stride, following, value_size + 15};
      for (Size panel = 0; panel < count; panel++) {
        State state = state_of(panel);
        Factors similarity{keys, key_size, state.queries, key_size};
        if (start == 0 || !weigh(scores, similarity, length, state.maxima, state.totals, next_keys)) {
          multiply(InOrder{{scores, false}}, similarity, length, next_keys);
          soften(scores, length, state.sums, value_size, state.maxima, state.totals);
        }
        multiply(InOrder{{state.sums, true}}, {values, value_stride, scores, length}, value_size, next_values);
      }
    }
    for (Size panel = 0; panel < count; panel++) {
      Size query = (first + panel) * PANEL, stride = job.heads * value_size;
      float* to = job.out + (image * job.queries + query) * stride + head * value_size;
      write_attended(to, stride, job.queries - query, state_of(panel).sums, value_size, state_of(panel).totals);
    }
  });
}
