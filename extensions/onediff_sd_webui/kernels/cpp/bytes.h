// Rows as bytes: rotating them, rounding them, and multiplying them. `declared/int8.py` says why they are rotated.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "vectors.h"

constexpr int CHUNK = 64, CHUNK_VECTORS = CHUNK / LANES, CHUNK_WORDS = CHUNK / 4, LARGEST_GROUP = 256;

typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(4 * LANES)));

// `plus_quads` adds the products of each word's four bytes, of which the left are unsigned. Without VNNI, that is
// quickest as two sums of 16 bits in each word, which may wrap on the way.
#if defined(__AVX512VNNI__)
constexpr bool IN_SHORTS = false;
INLINE Words plus_quads(Words sums, Words left, Words right) {
  return (Words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)left, (__m512i)right);
}
#elif defined(__AVX512BW__)
constexpr bool IN_SHORTS = true;
INLINE Words plus_quads(Words sums, Words left, Words right) {
  return (Words)((Shorts)sums + (Shorts)_mm512_maddubs_epi16((__m512i)left, (__m512i)right));
}
INLINE Integers added_up(Words sums) { return (Integers)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)); }
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
constexpr bool IN_SHORTS = false;
INLINE Words plus_quads(Words sums, Words left, Words right) {
  return (Words)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)left, (__m256i)right);
}
#elif defined(__AVX2__) && !defined(__AVX512F__)
constexpr bool IN_SHORTS = true;
INLINE Words plus_quads(Words sums, Words left, Words right) {
  return (Words)((Shorts)sums + (Shorts)_mm256_maddubs_epi16((__m256i)left, (__m256i)right));
}
INLINE Integers added_up(Words sums) { return (Integers)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }
#else  // too slow to be chosen, but it lets any processor test the VNNI kernel's logic
constexpr bool IN_SHORTS = false;
INLINE Words plus_quads(Words sums, Words left, Words right) {
  for (int shift = 0; shift < 32; shift += 8) sums += (left >> shift & 255) * (Words)((Integers)(right << (24 - shift)) >> 24);
  return sums;
}
#endif

template <bool ARE_SHORTS = IN_SHORTS, typename Sums>
INLINE Vector as_floats(Sums sums) {
  if constexpr (ARE_SHORTS) return __builtin_convertvector(added_up(sums), Vector);
  else return __builtin_convertvector((Integers)sums, Vector);
}

// A sum of 16 bits takes 32 products of a chunk. No pair of them saturates, since 2 * 90 * (90 + 90) < 2^15. By Cauchy
// and Schwarz, nor does their total exceed 181^2 < 2^15, since rounding lengthens 32 values by less than 3.
constexpr int LARGEST_BYTE = IN_SHORTS ? 90 : 127, LONGEST_HALF_CHUNK = 178;

INLINE Size group_of(Size depth) { return smaller(LARGEST_GROUP, depth & -depth); }

template <int DISTANCE, typename Lanes>
INLINE Lanes swapped(Lanes value) {
#define PARTNER(lane) (lane ^ DISTANCE)
  return SHUFFLE(value, value, PARTNER);
}

template <int DISTANCE = 1, typename Lanes, typename Join>
INLINE Lanes over_lanes(Lanes value, const Join& join) {
  if constexpr (DISTANCE == LANES) return value;
  else return over_lanes<2 * DISTANCE>(join(value, swapped<DISTANCE>(value)), join);
}

template <int DISTANCE = 1>
INLINE Vector mixed_across_lanes(Vector value) {
#define SIGN_OF(lane) (lane & DISTANCE ? -1.f : 1.f)
  if constexpr (DISTANCE == LANES) return value;
  else return mixed_across_lanes<2 * DISTANCE>(value * Vector{EACH_LANE(SIGN_OF)} + swapped<DISTANCE>(value));
}

struct Signs {
  float at[LARGEST_GROUP];

  constexpr Signs() : at() {
    for (int i = 0; i < LARGEST_GROUP; i++) at[i] = __builtin_parity(i & i >> 1 & 0x55) ? -1 : 1;
  }
};
constexpr Signs SIGNS;

// It lengthens each group by the root of its size.
INLINE void rotate(float* to, const float* from, Size length, Size group) {
  for (Size at = 0; at < length; at += CHUNK) {
    Vector held[CHUNK_VECTORS];
    const float* signs = SIGNS.at + (at & (group - 1));
    UNROLLED for (int v = 0; v < CHUNK_VECTORS; v++)
      held[v] = mixed_across_lanes(load(from + at + v * LANES) * load(signs + v * LANES));
    UNROLLED for (int distance = 1; distance < CHUNK_VECTORS; distance *= 2)
      UNROLLED for (int v = 0; v < CHUNK_VECTORS; v++)
        if (v & distance) {
          Vector first = held[v ^ distance];
          held[v ^ distance] = first + held[v], held[v] = first - held[v];
        }
    UNROLLED for (int v = 0; v < CHUNK_VECTORS; v++) store(to + at + v * LANES, held[v]);
  }
  for (Size distance = CHUNK; distance < group; distance *= 2)
    for (float* pair = to; pair < to + length; pair += 2 * distance)
      for (Size at = 0; at < distance; at += LANES) {
        Vector first = load(pair + at), second = load(pair + distance + at);
        store(pair + at, first + second), store(pair + distance + at, first - second);
      }
}

// What the byte 1 stands for in these values. A NaN or an infinity survives in it.
INLINE float scale_of(const float* values, Size length) {
  auto most = [](Integers a, Integers b) { return a > b ? a : b; };
  auto plus = [](Vector a, Vector b) { return a + b; };
  Integers sizes = (Integers)splat(1e-30f);  // whose bits are in the order of the floats, with NaN last
  for (Size at = 0; at < length; at += LANES) sizes = most(sizes, (Integers)load(values + at) & 0x7fffffff);
  float scale = ((Vector)over_lanes(sizes, most))[0] / LARGEST_BYTE;
  if (!IN_SHORTS) return scale;
  Vector longest = splat(LONGEST_HALF_CHUNK * LONGEST_HALF_CHUNK), factor = splat(1 / scale);
  for (Size at = 0; at < length; at += CHUNK) {
    Vector squares[2] = {};
    UNROLLED for (int v = 0; v < CHUNK_VECTORS; v++) {
      Vector value = load(values + at + v * LANES) * factor;
      squares[v / 2 % 2] += value * value;
    }
    longest = larger(longest, larger(over_lanes(squares[0], plus), over_lanes(squares[1], plus)));
  }
  return scale * (__builtin_sqrtf(longest[0]) / LONGEST_HALF_CHUNK);
}

// A word gets one lane of four vectors. Both factors have this order, so it changes no sum.
INLINE void round_chunk(float* words, const float* values, float scale, int offset) {
  Vector factor = splat(1 / scale), rounder = splat(12582912 + offset);  // leaves the byte in the sum's lowest bits
  UNROLLED for (int at = 0; at < CHUNK_WORDS; at += LANES) {
    Words word{};
    UNROLLED for (int v = 0; v < 4; v++) word |= ((Words)(load(values + 4 * at + v * LANES) * factor + rounder) & 255) << 8 * v;
    store(words + at, (Vector)word);
  }
}
