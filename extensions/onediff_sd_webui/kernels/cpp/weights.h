// A weight as its checkpoint stores it. One of 16 or 8 bits is widened a few rows at a time, on its way into a panel.
#pragma once

#if defined(__F16C__)
#include <immintrin.h>
#endif

#include "tile.h"

enum { FLOAT32, FLOAT16, BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2 };

typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef uint8_t Quarters __attribute__((vector_size(LANES)));

INLINE Vector from_float16(Halves bits) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)bits);
#elif defined(__F16C__)
  return _mm256_cvtph_ps((__m128i)bits);
#else
  // No float on the way is subnormal, since the host may have those flushed to zero.
  Integers wide = __builtin_convertvector(bits, Integers), size = wide & 0x7fff;
  Integers tiny = (Integers)(__builtin_convertvector(size, Vector) * 0x1p-24f), is_tiny = size < 0x400;
  Integers normal = ((size << 13) + (112 << 23)) | ((size >= 0x7c00) & 0x7f800000);
  return (Vector)((tiny & is_tiny) | (normal & ~is_tiny) | (wide >> 15) << 31);
#endif
}

INLINE Vector from_float8(Quarters bytes, bool is_e4m3) {
  Halves bits = __builtin_convertvector(bytes, Halves), size = bits & 127;
  if (!is_e4m3) return from_float16(bits << 8);
  return from_float16(bits >> 7 << 15 | size << 7 | (Halves)(size == 127)) * 256;
}

template <typename Bits>
INLINE Bits bits_at(const char* from, Size count) {
  Bits bits{};
  if (count >= LANES) memcpy(&bits, from, sizeof bits);
  else memcpy(&bits, from, count * sizeof bits / LANES);
  return bits;
}

struct Floats {
  const float* values;
  Size stride;
};

struct Weight {
  const char* bytes;
  Size format;

  Size bytes_each() const { return format == FLOAT32 ? 4 : format < FLOAT8_E4M3 ? 2 : 1; }

  // Some rows as floats. `spare` has room for them, each filled up to whole vectors.
  Floats read(Size at, Size stride, Size rows, Size length, float* spare) const {
    if (format == FLOAT32) return {(const float*)bytes + at, stride};
    Size padded = rounded_up(length, LANES);
    for (Size row = 0; row < rows; row++)
      for (Size column = 0; column < length; column += LANES) {
        const char* from = bytes + bytes_each() * (at + row * stride + column);
        float* to = spare + row * padded + column;
        if (format >= FLOAT8_E4M3) store(to, from_float8(bits_at<Quarters>(from, length - column), format == FLOAT8_E4M3));
        else if (format == FLOAT16) store(to, from_float16(bits_at<Halves>(from, length - column)));
        else store(to, (Vector)(__builtin_convertvector(bits_at<Halves>(from, length - column), Integers) << 16));
      }
    return {spare, padded};
  }

  Upcoming upcoming(Size at, Size stride, Size rows, Size length) const {
    return {(const float*)bytes + at * bytes_each() / 4, stride * bytes_each() / 4, rows, length * bytes_each() / 4};
  }
};
