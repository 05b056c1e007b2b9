// The widest vector of the processor that this is compiled for, and arithmetic on it.
#pragma once

#include <stdint.h>
#include <string.h>
#if defined(__AVX512F__)
#include <immintrin.h>
#endif

#define METHOD inline __attribute__((always_inline))
#define INLINE static METHOD
#define UNROLLED _Pragma("GCC unroll 64")

typedef int64_t Size;

#if defined(__AVX512F__)
constexpr int LANES = 16;
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif defined(__AVX__)
constexpr int LANES = 8;
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
constexpr int LANES = 4;
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));

INLINE Size smaller(Size a, Size b) { return a < b ? a : b; }
INLINE Size larger(Size a, Size b) { return a > b ? a : b; }
INLINE Size parts(Size whole, Size part) { return (whole + part - 1) / part; }
INLINE Size rounded_up(Size whole, Size unit) { return parts(whole, unit) * unit; }
// The size of even blocks: a multiple of `unit`, and about `most` at most.
INLINE Size block_of(Size whole, Size most, Size unit) { return rounded_up(parts(whole, parts(whole, most)), unit); }

INLINE Vector splat(float value) { return value - Vector{}; }

// With no arithmetic, since the word may hold a pair of bf16 values.
INLINE Vector splat_bits(const float* from) {
  int32_t word;
  memcpy(&word, from, sizeof word);
  return (Vector)(word + Integers{});
}

INLINE Vector load(const float* from) {
  Vector value;
  memcpy(&value, from, sizeof value);
  return value;
}

// Or g++ loads the value anew for each use, and the loads take longer than the arithmetic.
INLINE Vector in_a_register(Vector value) {
  asm("" : "+v"(value));
  return value;
}

INLINE void store(float* to, Vector value) { memcpy(to, &value, sizeof value); }

static __attribute__((noinline)) void copy_few(float* to, const float* from, Size count) {
  if (count > 0) memcpy(to, from, count * sizeof(float));
}

// These two touch only the first `count` floats, which may be none or more than a vector.
INLINE Vector load(const float* from, Size count) {
  if (__builtin_expect(count >= LANES, 1)) return load(from);
  float padded[LANES] = {};
  copy_few(padded, from, count);
  return load(padded);
}

INLINE void store(float* to, Vector value, Size count) {
  if (__builtin_expect(count >= LANES, 1)) return store(to, value);
  float whole[LANES];
  store(whole, value);
  copy_few(to, whole, count);
}

INLINE float sum_of(Vector value) {
  float sum = 0;
  UNROLLED for (int lane = 0; lane < LANES; lane++) sum += value[lane];
  return sum;
}

// A NaN in `b` survives, here and in all that follows: the WebUI looks for them.
#if defined(__AVX__) && !defined(__AVX512F__)  // where g++ would compare and then blend
INLINE Vector larger(Vector a, Vector b) { return __builtin_ia32_maxps256(a, b); }
INLINE Vector smaller(Vector a, Vector b) { return __builtin_ia32_minps256(a, b); }
#else
INLINE Vector larger(Vector a, Vector b) { return a > b ? a : b; }
INLINE Vector smaller(Vector a, Vector b) { return a < b ? a : b; }
#endif

constexpr float LOG2_E = 1.44269504089f;

// It stops at 2^-100, since products with anything smaller are subnormal, which is slow; and at 2^127 or infinity.
// Both series are minimax fits, within 1e-7.
INLINE Vector two_to_the(Vector x) {
#if defined(__AVX512DQ__)
  x = _mm512_max_ps(splat(-100), x);
  Vector part = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  Vector series = (part * 1.86712984e-3f + 9.01703079e-3f) * part + 5.57999128e-2f;
  return _mm512_scalef_ps(((series * part + 0.24016445f) * part + 0.693151312f) * part + 1, x);
#else
  x = smaller(splat(127), larger(splat(-100), x));
  constexpr float ROUNDER = 12582912 + 127;  // leaves a float's biased exponent in the sum's lowest bits
  Vector whole = x + ROUNDER, part = x - (whole - ROUNDER);
  Vector series = (part * 1.32647143e-3f + 9.67151264e-3f) * part + 5.55073377e-2f;
  return (((series * part + 0.240222421f) * part + 0.693146978f) * part + 1) * (Vector)((Integers)whole << 23);
#endif
}

INLINE Vector silu(Vector x) { return x / (1 + two_to_the(smaller(splat(100), x * -LOG2_E))); }

// By formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 of erf.
INLINE Vector gelu(Vector x) {
  Vector t = 1 / (1 + (0.3275911f * 0.70710678f) * larger(-x, x));
  Vector series = ((((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f) * t;
  Vector tail = 0.5f * series * two_to_the(x * x * (-0.5f * LOG2_E));
  return x * (x < 0 ? tail : 1 - tail);
}

#define FROM_LOW_HALVES(lane) (lane / 2 + lane % 2 * LANES)
#define FROM_HIGH_HALVES(lane) (LANES / 2 + FROM_LOW_HALVES(lane))
#if defined(__clang__)
#define SHUFFLE(a, b, order) __builtin_shufflevector(a, b, EACH_LANE(order))
#else
#define SHUFFLE(a, b, order) __builtin_shuffle(a, b, Integers{EACH_LANE(order)})
#endif

INLINE void transpose(Vector (&square)[LANES]) {
  UNROLLED for (int round = 1; round < LANES; round *= 2) {
    Vector mixed[LANES];
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
      mixed[2 * i] = SHUFFLE(square[i], square[i + LANES / 2], FROM_LOW_HALVES);
      mixed[2 * i + 1] = SHUFFLE(square[i], square[i + LANES / 2], FROM_HIGH_HALVES);
    }
    UNROLLED for (int i = 0; i < LANES; i++) square[i] = mixed[i];
  }
}

// to[column][row] = from[row][column], for one vector's worth of rows. Those from `rows` on count as zeros.
static __attribute__((noinline)) void pack_transposed(float* to, Size to_stride, const float* from, Size from_stride,
                                                      Size rows, Size columns) {
  Size column = 0;
  for (; rows >= LANES && column + LANES <= columns; column += LANES) {
    Vector square[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(from + i * from_stride + column);
    transpose(square);
    UNROLLED for (int i = 0; i < LANES; i++) store(to + (column + i) * to_stride, square[i]);
  }
  for (; column < columns; column++)
    for (int i = 0; i < LANES; i++) to[column * to_stride + i] = i < rows ? from[i * from_stride + column] : 0;
}
