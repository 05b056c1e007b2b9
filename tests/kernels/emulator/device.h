// What NVRTC provides, for compiling the kernels' own text as C++. Threads are fibres; `driver.cpp` runs them.
#pragma once

#include <math.h>

struct Index {
  unsigned x, y;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __expf expf
#define __popc __builtin_popcount

void __syncthreads();
unsigned long long exchanged(unsigned long long own, int distance);

template <typename Number>
Number __shfl_xor_sync(unsigned, Number value, int distance) {
  union {
    unsigned long long bits;
    Number number;
  } both{};
  both.number = value, both.bits = exchanged(both.bits, distance);
  return both.number;
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }

// In the place of the two `cvt` instructions.
#ifdef FLOAT16
typedef _Float16 Stored;
inline float widened(Stored value) { return value; }
inline Stored narrowed(float value) { return value; }
#endif
