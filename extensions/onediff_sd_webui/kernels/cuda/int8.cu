// The work before and after a matmul of bytes. `declared/int8.py` says what each computes.
// It follows `tokens.cu`, and uses its helpers.

constexpr int BYTE_THREADS = 256, MOST_BYTE_PACKS = 8;
enum { AS_STORED, AS_FLOAT32, AS_INT32, AS_E4M3, AS_E5M2 };

// [batch][tokens][width], of which a broadcast axis has the stride 0.
struct Matrix {
  const char* values;  // or null
  Size batch_stride, token_stride, format;
};

struct Token {
  unsigned image, position;
};

struct alignas(8) BytePack {
  unsigned words[2];
};

INLINE float from_fp8(unsigned byte, bool is_e4m3) {
  unsigned size = byte & 127, sign = byte >> 7 << 31;
  if (size >= (is_e4m3 ? 127 : 124)) return __uint_as_float(sign | 0x7f800000 | (size - 124) << 21);
  return __uint_as_float(sign | size << (is_e4m3 ? 20 : 21)) * (is_e4m3 ? 0x1p120f : 0x1p112f);
}

// Only a term's `x` may be in the last three formats.
template <bool IS_X = false>
INLINE Values load(const Matrix& matrix, Token token, int column) {
  Size at = token.image * matrix.batch_stride + token.position * matrix.token_stride + column;
  if (matrix.format == AS_STORED) return load((const Stored*)matrix.values + at);
  Values values;
  if (IS_X && matrix.format >= AS_E4M3) {
    BytePack pack = *(const BytePack*)(matrix.values + at);
    EACH(i) values.at[i] = from_fp8(pack.words[i / 4] >> i % 4 * 8 & 255, matrix.format == AS_E4M3);
    return values;
  }
  WidePack pack = *(const WidePack*)((const float*)matrix.values + at);
  values = pack.values;
  if (IS_X && matrix.format == AS_INT32) EACH(i) values.at[i] = (int)__float_as_uint(values.at[i]);
  return values;
}

INLINE Values affine(Values values, const Matrix& factor, float one, const Matrix& addend, Token token, int column) {
  if (factor.values) {
    Values factors = load(factor, token, column);
    EACH(i) values.at[i] *= factors.at[i] + one;
  }
  return addend.values ? values + load(addend, token, column) : values;
}

struct ScaledTerm {
  Matrix x, factor, addend, output_scales, bias;
  const float* token_scales;  // or null
  Size activation;
};

INLINE Values value_of(const ScaledTerm& term, unsigned row, Token token, int column) {
  Values values = load<true>(term.x, token, column);
  if (term.token_scales) EACH(i) values.at[i] *= term.token_scales[row];
  values = activated(affine(values, term.output_scales, 0, term.bias, token, column), term.activation);
  return affine(values, term.factor, 0, term.addend, token, column);
}

struct Finish {
  Stored* out;  // [rows][width]
  ScaledTerm term;
  Size rows, tokens, width;
};

KERNEL(BYTE_THREADS) int8_finish(Finish job) {
  unsigned pack = blockIdx.x * blockDim.x + threadIdx.x, packs = job.width / PACK, row = pack / packs, tokens = job.tokens;
  if (row >= job.rows) return;
  Values values = value_of(job.term, row, {row / tokens, row % tokens}, pack % packs * PACK);
  store(job.out + (Size)pack * PACK, narrowed(values));
}

INLINE Values flipped(Values values, int column, int group) {
  EACH(i) {
    unsigned at = (column + i) & (group - 1);
    if (__popc(at & at >> 1 & 0x55) & 1) values.at[i] = -values.at[i];
  }
  return values;
}

// All of a warp's threads must call it. It lengthens each group by the root of its size.
INLINE Values rotated(Values values, int column, int group) {
  values = flipped(values, column, group);
  UNROLLED for (int distance = 1; distance < PACK; distance *= 2)
    EACH(i) if (i & distance) {
      float first = values.at[i ^ distance];
      values.at[i ^ distance] = first + values.at[i], values.at[i] = first - values.at[i];
    }
  ROLLED for (int distance = 1; distance * PACK < group; distance *= 2) {
    float sign = threadIdx.x & distance ? -1 : 1;
    EACH(i) values.at[i] = values.at[i] * sign + __shfl_xor_sync(~0u, values.at[i], distance);
  }
  return values;
}

// A regular Hadamard matrix gives the same values, flipped again, and with each pair of an index's bits swapped.
INLINE void store_as_regular(char* row, unsigned column, unsigned group, unsigned word) {
  unsigned low = 0x55 & (group - 1), place = (column & ~(group - 1)) | (column & low) << 1 | (column >> 1 & low);
  *(unsigned*)(row + place) = (word & 0xff0000ff) | (word & 0xff00) << 8 | (word >> 8 & 0xff00);
}

// The bits of sizes are in the order of the floats, with NaN last.
INLINE unsigned larger(unsigned a, unsigned b) { return a > b ? a : b; }

INLINE float largest_in_block(unsigned size) {
  __shared__ unsigned of_warps[BYTE_THREADS / WARP];
  UNROLLED for (int distance = 1; distance < WARP; distance *= 2) size = larger(size, __shfl_xor_sync(~0u, size, distance));
  if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = size;
  __syncthreads();
  for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) size = larger(size, of_warps[warp]);
  return __uint_as_float(size);
}

struct ByteRows {
  char* out;      // [rows][width]
  float* scales;  // [rows]
  ScaledTerm terms[2];
  Matrix weight, bias, scale, shift;
  Size tokens, width, first_width, group, is_regular, largest, has_norm, is_centred;
  double eps, one;
};

// A block keeps its row in registers, so memory is read once.
KERNEL(BYTE_THREADS) int8_rows(ByteRows job) {
  unsigned row = blockIdx.x, tokens = job.tokens;
  int width = job.width, first_width = job.first_width, stride = blockDim.x * PACK;
  Token token{row / tokens, row % tokens};
#define EACH_TURN \
  UNROLLED for (int own = 0, column = threadIdx.x * PACK; own < MOST_BYTE_PACKS; own++, column += stride) if (own * stride < width)

  Values held[MOST_BYTE_PACKS] = {};
  // Rolled, since eight copies of `value_of` take seconds to compile and fill the instruction cache.
  ROLLED for (int turn = 0, column = threadIdx.x * PACK; column < width; turn++, column += stride) {
    Values values = column < first_width ? value_of(job.terms[0], row, token, column)
                                         : value_of(job.terms[1], row, token, column - first_width);
    UNROLLED for (int own = 0; own < MOST_BYTE_PACKS; own++)
      EACH(i) held[own].at[i] = own == turn ? values.at[i] : held[own].at[i];
  }
  float mean = 0, factor = 1, spread = 0;
  if (job.is_centred) {
    EACH_TURN EACH(i) mean += held[own].at[i];
    mean = sum_over_row(mean) / width;
  }
  if (job.has_norm) {
    EACH_TURN if (column < width) EACH(i) spread += (held[own].at[i] - mean) * (held[own].at[i] - mean);
    factor = rsqrtf(sum_over_row(spread) / width + (float)job.eps);
    EACH_TURN if (column < width) {
      EACH(i) held[own].at[i] = (held[own].at[i] - mean) * factor;
      held[own] = affine(held[own], job.weight, 0, job.bias, token, column);
      held[own] = affine(held[own], job.scale, job.one, job.shift, token, column);
    }
  }
  unsigned size = __float_as_uint(1e-30f);
  EACH_TURN {
    if (job.group > 1) held[own] = rotated(held[own], column, job.group);
    if (job.is_regular) held[own] = flipped(held[own], column, job.group);
    EACH(i) size = larger(size, __float_as_uint(held[own].at[i]) & 0x7fffffff);
  }
  float scale = largest_in_block(size) / job.largest, inverse = 1 / scale;
  if (threadIdx.x == 0) job.scales[row] = scale * rsqrtf(job.group);
  EACH_TURN if (column < width) {
    BytePack pack{};
    // The addend leaves the byte in the sum's lowest bits.
    EACH(i) pack.words[i / 4] |= (__float_as_uint(held[own].at[i] * inverse + 12582912.f) & 255) << i % 4 * 8;
    char* out = job.out + (Size)row * width;
    if (job.is_regular) {
      store_as_regular(out, column, job.group, pack.words[0]);
      store_as_regular(out, column + 4, job.group, pack.words[1]);
    } else {
      *(BytePack*)(out + column) = pack;
    }
  }
}
