// A weight as its checkpoint stores it. One of 16 bits is widened a few rows at a time, on its way into a panel.
#pragma once

#if defined(__F16C__)
#include <immintrin.h>
#endif

#include "tile.h"

enum { FLOAT32, FLOAT16, BFLOAT16 };

typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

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

struct Floats {
  const float* values;
  Size stride;
};

struct Weight {
  const char* bytes;
  Size format;

  Size bytes_each() const { return format == FLOAT32 ? 4 : 2; }

  // Some rows as floats. `spare` has room for them, each filled up to whole vectors.
  Floats read(Size at, Size stride, Size rows, Size length, float* spare) const {
    if (format == FLOAT32) return {(const float*)bytes + at, stride};
    Size padded = rounded_up(length, LANES);
    for (Size row = 0; row < rows; row++)
      for (Size column = 0; column < length; column += LANES) {
        const char* from = bytes + 2 * (at + row * stride + column);
        Halves bits{};
        if (column + LANES <= length) memcpy(&bits, from, sizeof bits);
        else memcpy(&bits, from, 2 * (length - column));
        Vector as_bfloat16 = (Vector)(__builtin_convertvector(bits, Integers) << 16);
        store(spare + row * padded + column, format == FLOAT16 ? from_float16(bits) : as_bfloat16);
      }
    return {spare, padded};
  }

  Upcoming upcoming(Size at, Size stride, Size rows, Size length) const {
    return {(const float*)bytes + at * bytes_each() / 4, stride * bytes_each() / 4, rows, length * bytes_each() / 4};
  }
};
