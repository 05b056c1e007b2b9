// How values are stored, and moved 16 bytes at a time. One of FLOAT16, BFLOAT16 and FLOAT32 is defined.
// No header is included, since torch ships none beside NVRTC on Windows.

typedef long long Size;

#define INLINE __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)  // most threads, least blocks on an SM
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define EACH(i) UNROLLED for (int i = 0; i < PACK; i++)

constexpr int PACK = 8, WARP = 32, ROW_THREADS = 128;

#if defined(FLOAT32)
typedef float Stored;
INLINE float widened(Stored value) { return value; }
INLINE Stored narrowed(float value) { return value; }

#elif defined(BFLOAT16)
typedef unsigned short Stored;
INLINE float widened(Stored value) { return __uint_as_float((unsigned)value << 16); }
INLINE Stored narrowed(float value) {
#if __CUDA_ARCH__ >= 800
  Stored narrow;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow) : "f"(value));
  return narrow;
#else  // older cards have no instruction for it
  unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

#elif defined(__CUDACC_RTC__)
typedef unsigned short Stored;
INLINE float widened(Stored value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
  return wide;
}
INLINE Stored narrowed(float value) {
  Stored narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow) : "f"(value));
  return narrow;
}
#endif

struct alignas(16) Pack {
  Stored at[PACK];
};

struct Values {
  float at[PACK];
};

INLINE Pack load_pack(const Stored* from) { return *(const Pack*)from; }
INLINE void store(Stored* to, Pack pack) { *(Pack*)to = pack; }

INLINE Values widened(Pack pack) {
  Values values;
  EACH(i) values.at[i] = widened(pack.at[i]);
  return values;
}

INLINE Pack narrowed(Values values) {
  Pack pack;
  EACH(i) pack.at[i] = narrowed(values.at[i]);
  return pack;
}

INLINE Values load(const Stored* from) { return widened(load_pack(from)); }
INLINE Values load_or_zeros(const Stored* base, Size offset) { return base ? load(base + offset) : Values{}; }

INLINE Values operator+(Values left, Values right) {
  EACH(i) left.at[i] += right.at[i];
  return left;
}

template <typename Number>
INLINE Number sum_over_warp(Number value) {
  UNROLLED for (int distance = WARP / 2; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}
