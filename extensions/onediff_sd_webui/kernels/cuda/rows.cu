// Kernels for rows: a transformer's tokens, or the pixels of a channels-last image.

constexpr int MOST_PACKS_PER_LANE = 8;

struct LayerNorm {
  Stored *out, *total;  // [rows][width]. The second gets x + addend; it is null if the addend is.
  const Stored *x, *addend, *weight, *offset;
  Size rows, width;
  double eps;
};

// A warp keeps its row in registers, so memory is read once.
KERNEL(ROW_THREADS) layer_norm(LayerNorm job) {
  Size row = (Size)blockIdx.x * blockDim.y + threadIdx.y, start = row * job.width;
  if (row >= job.rows) return;
#define EACH_OWN_PACK                                                                        \
  UNROLLED for (int own = 0, column = threadIdx.x * PACK; own < MOST_PACKS_PER_LANE; own++, column += WARP * PACK) \
    if (column < job.width)

  Pack packs[MOST_PACKS_PER_LANE];
  EACH_OWN_PACK {
    packs[own] = load_pack(job.x + start + column);
    if (job.addend) packs[own] = narrowed(widened(packs[own]) + load(job.addend + start + column));
  }
  float sum = 0, spread = 0;
  EACH_OWN_PACK EACH(i) sum += widened(packs[own].at[i]);
  float mean = sum_over_warp(sum) / job.width;
  EACH_OWN_PACK EACH(i) spread += (widened(packs[own].at[i]) - mean) * (widened(packs[own].at[i]) - mean);
  float scale = rsqrtf(sum_over_warp(spread) / job.width + (float)job.eps);
  EACH_OWN_PACK {
    Values values = widened(packs[own]), weight = load(job.weight + column), offset = load(job.offset + column);
    EACH(i) values.at[i] = (values.at[i] - mean) * scale * weight.at[i] + offset.at[i];
    store(job.out + start + column, narrowed(values));
    if (job.total) store(job.total + start + column, packs[own]);
  }
}

struct Sum {
  Stored* out;                      // [rows][width]
  const Stored *x, *bias, *addend;  // the last may be null
  Size elements, width;
};

KERNEL(ROW_THREADS) add_biased(Sum job) {
  Size at = ((Size)blockIdx.x * blockDim.x + threadIdx.x) * PACK;
  if (at >= job.elements) return;
  store(job.out + at, narrowed(load(job.x + at) + load(job.bias + at % job.width) + load_or_zeros(job.addend, at)));
}
