// The work between a transformer's matmuls. `declared/tokens.py` says what each computes.

constexpr int TOKEN_THREADS = 256, MOST_PACKS_PER_THREAD = 4;

// Rows along three axes, of which a broadcast one has the stride 0.
struct Rows {
  char* values;  // or null
  Size strides[3], is_fp32;
};

struct Extent {
  Size sides[3], width;
};

// In 32 bits, since a division in 64 takes a hundred instructions.
struct Spot {
  unsigned along[3];
};

INLINE Spot spot_of(unsigned row, const Extent& extent) {
  unsigned inner = extent.sides[2], middle = extent.sides[1];
  return {{row / inner / middle, row / inner % middle, row % inner}};
}

INLINE Size start_of(const Rows& rows, Spot spot) {
  return spot.along[0] * rows.strides[0] + spot.along[1] * rows.strides[1] + spot.along[2] * rows.strides[2];
}

struct alignas(16) WidePack {
  Values values;
};

INLINE Values load(const Rows& rows, Spot spot, int column) {
  Size at = start_of(rows, spot) + column;
  if (!rows.is_fp32) return load((const Stored*)rows.values + at);
  WidePack pack = *(const WidePack*)((const float*)rows.values + at);
  return pack.values;
}

INLINE void store(const Rows& rows, Spot spot, int column, Values values) {
  store((Stored*)rows.values + start_of(rows, spot) + column, narrowed(values));
}

INLINE Values affine(Values values, const Rows& factor, float one, const Rows& addend, Spot spot, int column) {
  if (factor.values) {
    Values factors = load(factor, spot, column);
    EACH(i) values.at[i] *= factors.at[i] + one;
  }
  return addend.values ? values + load(addend, spot, column) : values;
}

// Over the `blockDim.x` threads of a row, which are a power of two. All of the block's threads must call it.
INLINE float sum_over_row(float value) {
  __shared__ float of_warps[TOKEN_THREADS / WARP];
  for (unsigned distance = 1; distance < blockDim.x && distance < WARP; distance *= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  if (blockDim.x <= WARP) return value;
  unsigned warps = blockDim.x / WARP, first = threadIdx.y * warps;
  __syncthreads();  // the last sum may still be being read
  if (threadIdx.x % WARP == 0) of_warps[first + threadIdx.x / WARP] = value;
  __syncthreads();
  value = 0;
  for (unsigned warp = 0; warp < warps; warp++) value += of_warps[first + warp];
  return value;
}

struct NormRows {
  Extent extent;
  Rows out, x, weight, bias, scale, shift, matrices;
  Size has_norm, is_centred;
  double eps, one, sign;
};

// A row stays in its threads' registers, so memory is read once.
KERNEL(TOKEN_THREADS) norm_rows(NormRows job) {
  unsigned row = blockIdx.x * blockDim.y + threadIdx.y;
  int width = row < job.extent.sides[0] * job.extent.sides[1] * job.extent.sides[2] ? job.extent.width : 0;
  Spot spot = spot_of(row, job.extent);
#define EACH_HELD_PACK                                                                                          \
  UNROLLED for (int own = 0, column = threadIdx.x * PACK; own < MOST_PACKS_PER_THREAD; own++, column += blockDim.x * PACK) \
    if (column < width)

  Values held[MOST_PACKS_PER_THREAD];
  EACH_HELD_PACK held[own] = load(job.x, spot, column);
  float mean = 0, factor = 1, spread = 0;
  if (job.is_centred) {
    EACH_HELD_PACK EACH(i) mean += held[own].at[i];
    mean = sum_over_row(mean) / job.extent.width;
  }
  if (job.has_norm) {
    EACH_HELD_PACK EACH(i) spread += (held[own].at[i] - mean) * (held[own].at[i] - mean);
    factor = rsqrtf(sum_over_row(spread) / job.extent.width + (float)job.eps);
  }
  EACH_HELD_PACK {
    Values values = held[own];
    EACH(i) values.at[i] = (values.at[i] - mean) * factor;
    values = affine(values, job.weight, 0, job.bias, spot, column);
    values = affine(values, job.scale, job.one, job.shift, spot, column);
    if (job.matrices.values) UNROLLED for (int half = 0; half < 2; half++) {
      Values entries = load(job.matrices, spot, 2 * column + half * PACK);
      UNROLLED for (int pair = 0; pair < 2; pair++) {
        int at = 4 * half + 2 * pair, entry = 4 * pair;
        float even = values.at[at], odd = values.at[at + 1];
        values.at[at] = even * entries.at[entry] + odd * (float)job.sign * entries.at[entry + 1];
        values.at[at + 1] = even * entries.at[entry + 2] + odd * entries.at[entry + 3];
      }
    }
    store(job.out, spot, column, values);
  }
}

enum { NO_ACTIVATION, SILU, TANH_GELU, GELU };

INLINE Values activated(Values values, Size activation) {
  if (activation == GELU) EACH(i) values.at[i] *= 0.5f * (1 + erff(values.at[i] * 0.70710678f));
  else if (activation) EACH(i) {
    float x = values.at[i], steep = activation == SILU ? x : 1.59576912f * x * (1 + 0.044715f * x * x);
    values.at[i] = __fdividef(x, 1 + __expf(-steep));
  }
  return values;
}

struct TermRows {
  Extent extent;
  Rows out, x, factor, addend;
  Size activation;
};

KERNEL(TOKEN_THREADS) term_rows(TermRows job) {
  unsigned pack = blockIdx.x * blockDim.x + threadIdx.x, packs = job.extent.width / PACK, row = pack / packs;
  if (row >= job.extent.sides[0] * job.extent.sides[1] * job.extent.sides[2]) return;
  Spot spot = spot_of(row, job.extent);
  int column = pack % packs * PACK;
  Values values = activated(load(job.x, spot, column), job.activation);
  store(job.out, spot, column, affine(values, job.factor, 0, job.addend, spot, column));
}
