// The work between a transformer's matmuls. `declared/tokens.py` says what each computes.
#pragma once

#include "team.h"

// Rows along three axes, of which a broadcast one has the stride 0.
struct Rows {
  float* values;  // or null
  Size strides[3];
};

struct Extent {
  Size sides[3], width;

  Size rows() const { return sides[0] * sides[1] * sides[2]; }

  float* row_of(const Rows& rows, Size row) const {
    if (!rows.values) return nullptr;
    Size outer = row / sides[2];
    return rows.values + outer / sides[1] * rows.strides[0] + outer % sides[1] * rows.strides[1] +
           row % sides[2] * rows.strides[2];
  }

  template <typename Work>
  Size for_each_row(const Team& team, const Work& work) const {
    Size block = parts(32 * 1024, width);
    return team.run(parts(rows(), block), 0, [&](Size task, float*) {
      for (Size row = task * block; row < smaller(rows(), (task + 1) * block); row++) work(row);
    });
  }
};

struct Norm {
  Extent extent;
  Rows out, x, weight, bias, scale, shift, matrices;
  Size has_norm, is_centred;
  double eps, one, sign;
};

extern "C" Size norm_rows(const Team& team, const Norm& job) {
  Size width = job.extent.width, whole = width / LANES * LANES;
  return job.extent.for_each_row(team, [&](Size row) {
    auto at = [&](const Rows& rows) { return job.extent.row_of(rows, row); };
    float *out = at(job.out), *x = at(job.x), *weight = at(job.weight), *bias = at(job.bias);
    float *scale = at(job.scale), *shift = at(job.shift), *matrices = at(job.matrices), mean = 0, factor = 1;
    if (job.has_norm) {
      Vector sums{}, squares{};
      for (Size c = 0; job.is_centred && c < width; c += LANES) sums += load(x + c, width - c);
      mean = sum_of(sums) / width;
      for (Size c = 0; c < whole; c += LANES) squares += (load(x + c) - mean) * (load(x + c) - mean);
      float spread = sum_of(squares);
      for (Size c = whole; c < width; c++) spread += (x[c] - mean) * (x[c] - mean);
      factor = 1 / __builtin_sqrtf(spread / width + float(job.eps));
    }
    for (Size c = 0; c < width; c += LANES) {
      Size left = width - c;
      Vector value = (load(x + c, left) - mean) * factor;
      if (weight) value *= load(weight + c, left);
      if (bias) value += load(bias + c, left);
      if (scale) value *= load(scale + c, left) + float(job.one);
      if (shift) value += load(shift + c, left);
      store(out + c, value, left);
    }
    float sign = job.sign;
    for (Size c = 0; matrices && c < width; c += 2) {
      float even = out[c], odd = out[c + 1], *matrix = matrices + 2 * c;
      out[c] = even * matrix[0] + odd * sign * matrix[1], out[c + 1] = even * matrix[2] + odd * matrix[3];
    }
  });
}

enum { NO_ACTIVATION, SILU, TANH_GELU, GELU };

struct Term {
  Extent extent;
  Rows out, x, factor, addend;
  Size activation;
};

INLINE Vector tanh_gelu(Vector x) {
  return x / (1 + two_to_the(smaller(splat(100), x * (1 + 0.044715f * x * x) * (-1.59576912f * LOG2_E))));
}

extern "C" Size term_rows(const Team& team, const Term& job) {
  return job.extent.for_each_row(team, [&](Size row) {
    auto at = [&](const Rows& rows) { return job.extent.row_of(rows, row); };
    float *out = at(job.out), *x = at(job.x), *factor = at(job.factor), *addend = at(job.addend);
    for (Size c = 0, left = job.extent.width; left > 0; c += LANES, left -= LANES) {
      Vector value = load(x + c, left);
      if (job.activation == GELU) value = gelu(value);
      else if (job.activation) value = job.activation == SILU ? silu(value) : tanh_gelu(value);
      if (factor) value *= load(factor + c, left);
      if (addend) value += load(addend + c, left);
      store(out + c, value, left);
    }
  });
}
