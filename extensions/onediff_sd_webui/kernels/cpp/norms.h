// GroupNorm for channels-last images, as a table that a convolution can apply while it reads.
#pragma once

#include "team.h"

struct Moments {
  double* out;     // [batch][slices][2][channels]: sums, and sums of squares
  const float* x;  // [batch][pixels][channels]
  Size batch, pixels, channels, slices;
};

// Short runs are summed in floats around their first pixel, which keeps the digits when the mean is far from zero.
extern "C" Size moments(const Team& team, const Moments& job) {
  constexpr Size RUN = 32;
  Size channels = job.channels, slice = parts(job.pixels, job.slices), padded = rounded_up(channels, LANES);
  return team.run(job.batch * job.slices, 2 * padded, [&](Size task, float* sums) {
    float* squares = sums + padded;
    double* totals = job.out + task * 2 * channels;
    memset(totals, 0, 2 * channels * sizeof(double));
    Size first = task % job.slices * slice, last = smaller(job.pixels, first + slice);
    for (Size start = first; start < last; start += RUN) {
      const float* origin = job.x + (task / job.slices * job.pixels + start) * channels;
      Size count = smaller(RUN, last - start);
      memset(sums, 0, 2 * padded * sizeof(float));
      for (Size pixel = 1; pixel < count; pixel++)
        for (Size c = 0; c < channels; c += LANES) {
          Vector offset = load(origin + pixel * channels + c, channels - c) - load(origin + c, channels - c);
          store(sums + c, load(sums + c) + offset);
          store(squares + c, load(squares + c) + offset * offset);
        }
      for (Size c = 0; c < channels; c++) {
        double base = origin[c];
        totals[c] += sums[c] + count * base;
        totals[channels + c] += squares[c] + (2.0 * sums[c] + count * base) * base;
      }
    }
  });
}

struct NormTable {
  float* out;           // [batch][3][channels]: means, scales and biases
  const double* sums;   // what `moments` gave
  const float* weight;  // or null
  const float* bias;    // or null
  Size batch, pixels, channels, slices, groups;
  double eps;
};

// Too little work to share among threads.
extern "C" Size norm_table(const Team&, const NormTable& job) {
  Size channels = job.channels, members = channels / job.groups;
  for (Size image = 0; image < job.batch; image++)
    for (Size first = 0; first < channels; first += members) {
      double sum = 0, squares = 0, count = double(job.pixels) * members;
      for (Size slice = 0; slice < job.slices; slice++) {
        const double* totals = job.sums + (image * job.slices + slice) * 2 * channels;
        for (Size c = first; c < first + members; c++) sum += totals[c], squares += totals[channels + c];
      }
      double mean = sum / count, variance = squares / count - mean * mean;
      double scale = 1 / __builtin_sqrt((variance < 0 ? 0 : variance) + job.eps);  // a NaN stays one
      float* table = job.out + image * 3 * channels;
      for (Size c = first; c < first + members; c++) {
        table[c] = mean;
        table[channels + c] = job.weight ? scale * job.weight[c] : scale;
        table[2 * channels + c] = job.bias ? job.bias[c] : 0;
      }
    }
  return 0;
}

// `table` is one image's [3][channels]: means, scales and biases.
INLINE void normalise_pixel(float* to, const float* from, const float* table, Size channels, Size count, bool then_silu) {
  for (Size c = 0; c < count; c += LANES) {
    Size left = count - c;
    Vector centred = load(from + c, left) - load(table + c, left);
    Vector value = centred * load(table + channels + c, left) + load(table + 2 * channels + c, left);
    store(to + c, then_silu ? silu(value) : value, left);
  }
}

struct Normalise {
  float* out;
  const float* x;
  const float* table;
  Size batch, pixels, channels, then_silu;
};

constexpr Size ROWS_PER_TASK = 64;

extern "C" Size normalise(const Team& team, const Normalise& job) {
  Size rows = job.batch * job.pixels, channels = job.channels;
  return team.run(parts(rows, ROWS_PER_TASK), 0, [&](Size task, float*) {
    for (Size row = task * ROWS_PER_TASK; row < smaller(rows, (task + 1) * ROWS_PER_TASK); row++) {
      const float* table = job.table + row / job.pixels * 3 * channels;
      normalise_pixel(job.out + row * channels, job.x + row * channels, table, channels, channels, job.then_silu);
    }
  });
}
