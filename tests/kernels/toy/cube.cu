struct Cube {
  Stored* out;
  const Stored* x;
  Size count;
};

KERNEL(128) cube(Cube job) {
  Size at = (Size)blockIdx.x * blockDim.x + threadIdx.x;
  if (at < job.count) job.out[at] = narrowed(widened(job.x[at]) * widened(job.x[at]) * widened(job.x[at]));
}
