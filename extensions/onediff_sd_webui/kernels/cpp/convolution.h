// 3x3 convolutions by Winograd's F(4x4, 3x3), with the norm or the upsampling before them and the addition after.
// Weights are transformed on the way, a block at a time, so no transformed copy of a weight is ever kept.
#pragma once

#include "norms.h"
#include "tile.h"
#include "weights.h"

struct Convolution {
  float* out;           // [batch][out_height][out_width][outputs]
  const float* x;       // [batch][height][width][inputs]
  Weight weight;        // [outputs][inputs][3][3]
  const float* bias;    // [batch][outputs], or null
  const float* table;   // of a norm, or null
  const float* addend;  // like out, or null
  Size batch, height, width, inputs, outputs, padding, then_silu, doubles;
};

// The three transforms along one axis, for the points 0, 1, -1, 2, -2 and infinity.
INLINE void input_points(Vector (&to)[6], const Vector (&d)[6]) {
  Vector even = d[4] - 4 * d[2], odd = d[3] - 4 * d[1], near = d[4] - d[2], far = d[3] - d[1];
  to[0] = 4 * d[0] - 5 * d[2] + d[4], to[5] = 4 * d[1] - 5 * d[3] + d[5];
  to[1] = even + odd, to[2] = even - odd, to[3] = near + 2 * far, to[4] = near - 2 * far;
}

INLINE void filter_points(Vector (&to)[6], Vector a, Vector b, Vector c) {
  Vector even = (a + c) * (-1.f / 6), uneven = a * (1.f / 24) + c * (1.f / 6);
  to[0] = a * 0.25f, to[5] = c;
  to[1] = even - b * (1.f / 6), to[2] = even + b * (1.f / 6);
  to[3] = uneven + b * (1.f / 12), to[4] = uneven - b * (1.f / 12);
}

INLINE void output_pixels(Vector (&to)[4], const Vector (&m)[6]) {
  Vector sum = m[1] + m[2], difference = m[1] - m[2], far_sum = m[3] + m[4], far_difference = m[3] - m[4];
  to[0] = m[0] + sum + far_sum, to[1] = difference + 2 * far_difference;
  to[2] = sum + 4 * far_sum, to[3] = difference + 8 * far_difference + m[5];
}

// The 36 planes of points and of sums outgrow the core's own cache, but are read in order.
struct StreamedSums : Stored {
  METHOD void fetch(const Factors& factors, Size row, int height, Size step) const {
    __builtin_prefetch(factors.left + (row + 3 * ROWS) * factors.row_stride + step * height);
    __builtin_prefetch(sums + (row + height) * PANEL + step * PANEL / 8);
  }
};

struct Winograd : Convolution {
  static constexpr Size RUN = 8, STAGED_WIDTH = 4 * RUN + 2;  // neighbouring tiles, whose pixels are prepared once
  static constexpr Size MOST_TILES = 66, FEW_TILES = 48;
  static constexpr Size SKEW = 16;  // between the points' planes, which would otherwise share a set of the cache

  Size out_height, out_width, down, across, tiles, tile_block, tile_blocks, panel_block, panel_blocks, depth_block;
  Size points_plane, weights_plane, sums_plane, points_size, staged_size;

  Winograd(const Convolution& job, Size threads) : Convolution(job) {
    out_height = (height << doubles) + 2 * padding - 2, out_width = (width << doubles) + 2 * padding - 2;
    down = parts(out_height, 4), across = parts(out_width, 4), tiles = batch * down * across;
    tile_block = block_of(tiles, MOST_TILES, 1);
    // So that the transformed weights are still in the core's own cache when they are used.
    depth_block = block_of(inputs, tile_block <= FEW_TILES ? 32 : 64, LANES);
    // Dividing the tiles repeats the weights' transform, and dividing the outputs repeats the input's. So both go
    // only as far as it takes to keep each thread busy.
    Size panels = parts(outputs, PANEL), shares = 1;
    tile_block = smaller(tile_block, larger(2 * ROWS, parts(tiles, parts(3 * threads, panels))));
    tile_blocks = parts(tiles, tile_block);
    while (shares < panels && tile_blocks * shares % threads && tile_blocks * shares < 6 * threads) shares++;
    panel_block = parts(panels, shares), panel_blocks = parts(panels, panel_block);
    points_plane = tile_block * depth_block + SKEW, points_size = parts(inputs, depth_block) * 36 * points_plane;
    weights_plane = depth_block * PANEL + SKEW, sums_plane = tile_block * PANEL + SKEW;
    staged_size = 6 * STAGED_WIDTH * depth_block;
  }

  Size scratch_size() const { return points_size + staged_size + 36 * (weights_plane + sums_plane); }

  // Doubled pixels come in equal pairs, so along each axis the point -1 is zero: 25 products are left of 36.
  bool vanishes(int point) const { return doubles && (point / 6 == 2 || point % 6 == 2); }

  void stage(float* staged, Size tile, Size count, Size channel, Size depth) const {
    Size image = tile / (down * across), top = tile / across % down * 4 - padding, left = tile % across * 4 - padding;
    for (Size i = 0; i < 6; i++)
      for (Size j = 0; j < 4 * count + 2; j++) {
        float* to = staged + (i * STAGED_WIDTH + j) * depth_block;
        Size row = (top + i) >> doubles, column = (left + j) >> doubles;
        if (row < 0 || row >= height || column < 0 || column >= width) {
          memset(to, 0, depth * sizeof(float));
          continue;
        }
        const float* from = x + ((image * height + row) * width + column) * inputs + channel;
        for (Size c = 0; c < depth; c += 16) __builtin_prefetch(from + 4 * inputs + c);
        if (table) normalise_pixel(to, from, table + image * 3 * inputs + channel, inputs, depth, then_silu);
        else memcpy(to, from, depth * sizeof(float));
      }
  }

  __attribute__((noinline)) void transform_tile(float* to, const float* staged, Size depth) const {
    const Size plane = points_plane, pixel = depth_block;
    for (Size c = 0; c < depth; c += LANES) {
      Vector half_done[6][6], line[6], points[6];
      for (int j = 0; j < 6; j++) {
        UNROLLED for (int i = 0; i < 6; i++) line[i] = load(staged + (i * STAGED_WIDTH + j) * pixel + c, depth - c);
        input_points(points, line);
        UNROLLED for (int i = 0; i < 6; i++) half_done[i][j] = points[i];
      }
      for (int i = 0; i < 6; i++) {
        input_points(points, half_done[i]);
        UNROLLED for (int j = 0; j < 6; j++) store(to + (6 * i + j) * plane + c, points[j]);
      }
    }
  }

  void transform_input(float* points, float* staged, Size first, Size count) const {
    for (Size done = 0, run; done < count; done += run) {
      run = smaller(smaller(RUN, count - done), across - (first + done) % across);
      for (Size channel = 0; channel < inputs; channel += depth_block) {
        Size depth = smaller(depth_block, inputs - channel);
        stage(staged, first + done, run, channel, depth);
        float* planes = points + channel / depth_block * 36 * points_plane;
        for (Size i = 0; i < run; i++)
          transform_tile(planes + (done + i) * depth_block, staged + 4 * i * depth_block, depth);
      }
    }
  }

  __attribute__((noinline)) void transform_weights(float* weights, Size output, Size channel, Size depth) const {
    const Size plane = weights_plane;
    for (Size start = 0; start < depth; start += LANES) {
      Size count = smaller(LANES, depth - start);
      alignas(64) float taps[9 * LANES * PANEL], widened[LANES * 9 * LANES];
      for (Size lane = 0; lane < PANEL; lane += LANES) {
        Size rows = smaller(LANES, outputs - output - lane);
        Size first = ((output + lane) * inputs + channel + start) * 9;
        Floats from = weight.read(first, 9 * inputs, rows, 9 * count, widened);
        pack_transposed(taps + lane, PANEL, from.values, from.stride, rows, 9 * count);
      }
      for (Size at = 0; at < count * PANEL; at += LANES) {
        const float* g = taps + at / PANEL * 9 * PANEL + at % PANEL;
        Vector columns[3][6], points[6];
        UNROLLED for (int j = 0; j < 3; j++)
          filter_points(columns[j], load(g + j * PANEL), load(g + (3 + j) * PANEL), load(g + (6 + j) * PANEL));
        float* to = weights + start * PANEL + at;
        UNROLLED for (int i = 0; i < 6; i++) {
          filter_points(points, columns[0][i], columns[1][i], columns[2][i]);
          UNROLLED for (int j = 0; j < 6; j++, to += plane) store(to, points[j]);
        }
      }
    }
  }

  Size offset_of(Size tile, Size output) const {
    Size image = tile / (down * across), top = tile / across % down * 4, left = tile % across * 4;
    return ((image * out_height + top) * out_width + left) * outputs + output;
  }

  __attribute__((noinline)) void transform_output(const float* sums, Size tile, Size output) const {
    const Size rows = smaller(4, out_height - tile / across % down * 4), plane = sums_plane;
    const Size columns = smaller(4, out_width - tile % across * 4), pixel = outputs, line_length = out_width * outputs;
    const Size corner = offset_of(tile, output), ahead = offset_of(smaller(tile + 2, tiles - 1), output) - corner;
    const float* biases = bias ? bias + tile / (down * across) * outputs + output : nullptr;
    for (Size lane = 0; lane < smaller(PANEL, outputs - output); lane += LANES) {
      Size count = outputs - output - lane;
      Vector half_done[4][6], line[6], pixels[4], offset = biases ? load(biases + lane, count) : Vector{};
      for (int j = 0; j < 6; j++) {
        UNROLLED for (int i = 0; i < 6; i++) line[i] = load(sums + (6 * i + j) * plane + lane);
        UNROLLED for (int i = 0; i < 6; i++) __builtin_prefetch(sums + (6 * i + j) * plane + lane + PANEL);
        output_pixels(pixels, line);
        UNROLLED for (int i = 0; i < 4; i++) half_done[i][j] = pixels[i];
      }
      for (int i = 0; i < rows; i++) {
        output_pixels(pixels, half_done[i]);
        for (int j = 0; j < columns; j++) {
          Size at = corner + i * line_length + j * pixel + lane;
          __builtin_prefetch(out + at + ahead, 1);
          if (addend) __builtin_prefetch(addend + at + ahead);
          store(out + at, addend ? pixels[j] + offset + load(addend + at, count) : pixels[j] + offset, count);
        }
      }
    }
  }

  void operator()(Size task, float* points) const {
    float *staged = points + points_size, *weights = staged + staged_size, *sums = weights + 36 * weights_plane;
    Size first = task / panel_blocks * tile_block, count = smaller(tile_block, tiles - first);
    transform_input(points, staged, first, count);
    for (int point = 0; point < 36; point++)
      if (vanishes(point)) memset(sums + point * sums_plane, 0, count * PANEL * sizeof(float));
    Size first_output = task % panel_blocks * panel_block * PANEL;
    for (Size output = first_output; output < smaller(outputs, first_output + panel_block * PANEL); output += PANEL) {
      for (Size channel = 0; channel < inputs; channel += depth_block) {
        Size depth = smaller(depth_block, inputs - channel);
        transform_weights(weights, output, channel, depth);
        Size next_channel = (channel + depth) % inputs, next_output = next_channel ? output : output + PANEL;
        Upcoming next = weight.upcoming((next_output * inputs + next_channel) * 9, 9 * inputs,
                                        smaller(PANEL, outputs - next_output),
                                        9 * smaller(depth_block, inputs - next_channel));
        const float* planes = points + channel / depth_block * 36 * points_plane;
        for (int point = 0; point < 36; point++) {
          Factors factors{planes + point * points_plane, depth_block, weights + point * weights_plane, depth};
          if (!vanishes(point)) multiply(StreamedSums{{sums + point * sums_plane, channel > 0}}, factors, count, next);
        }
      }
      for (Size i = 0; i < count; i++) transform_output(sums + i * PANEL, first + i, output);
    }
  }
};

extern "C" Size convolution(const Team& team, const Convolution& job) {
  Winograd plan(job, team.threads);
  return team.run(plan.tile_blocks * plan.panel_blocks, plan.scratch_size(), plan);
}
