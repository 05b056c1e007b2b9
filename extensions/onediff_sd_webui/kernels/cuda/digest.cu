// The digests of several weights in one launch. A warp sums one row of 4 kB, and `blockIdx.y` picks the weight.

constexpr int DIGEST_ROW = 1024;

struct alignas(16) Words {
  int at[4];
};

struct Digested {
  Size first_sum;
  const int* words;
  Size length;
};

struct Digests {
  Size* sums;
  const int* factors;  // [DIGEST_ROW]
  Digested weights[64];
};

KERNEL(ROW_THREADS) digest(Digests job) {
  Size row = (Size)blockIdx.x * blockDim.y + threadIdx.y;
  Size left = job.weights[blockIdx.y].length - row * DIGEST_ROW;
  if (left <= 0) return;
  const int* from = job.weights[blockIdx.y].words + row * DIGEST_ROW;
  unsigned long long sum = 0;  // which may wrap around
  for (int column = threadIdx.x * 4; column < DIGEST_ROW && column < left; column += WARP * 4) {
    Words words = *(const Words*)(from + column), factors = *(const Words*)(job.factors + column);
    UNROLLED for (int i = 0; i < 4; i++) sum += (Size)words.at[i] * factors.at[i];
  }
  sum = sum_over_warp(sum);
  if (threadIdx.x == 0) job.sums[job.weights[blockIdx.y].first_sum + row] = sum;
}
