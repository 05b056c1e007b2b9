// GroupNorm of a channels-last image, in two launches with one shape. A block takes a band of whole groups in one slice
// of one image's pixels, and a thread one pack of channels in every `blockDim.y`th pixel. Sums have a fixed order, so a
// seed repeats.

constexpr int NORM_THREADS = 512, NORM_BLOCKS_PER_SM = 2, MOST_GROUPS = 256;
constexpr int LOADS_IN_FLIGHT = 64 / sizeof(Pack);  // more would spill registers

struct Moments {
  float count, mean, spread;  // the last is the sum of squared deviations

  // Chan's formula, which keeps its digits when the mean is far from zero.
  INLINE void join(Moments other) {
    if (other.count == 0) return;
    float share = other.count / (count + other.count), distance = other.mean - mean;
    spread += other.spread + distance * distance * count * share;
    mean += distance * share;
    count += other.count;
  }
};

struct GroupNorm {
  Stored* out;          // [batch][pixels][channels]
  Stored* joined;       // like out, or null: gets x beside skip
  Moments* of_slices;   // [batch][slices][groups]
  const Stored* x;      // [batch][pixels][x_channels]
  const Stored* skip;   // the other channels, or null
  const Stored* bias;   // [channels], or null. These two are added first.
  const Stored* shift;  // [batch][shift_stride], or null
  const Stored *weight, *offset;
  Size pixels, channels, x_channels, shift_stride, groups, bands, slice_length, then_silu;
  double eps;
};

// The pixels and channels of a thread.
struct Place {
  int channel, length, stride;
  Size first;  // in `out` and `joined`
  const Stored* source;

  INLINE Place(const GroupNorm& job) {
    unsigned bands = job.bands;
    Size begin = blockIdx.x / bands * job.slice_length, left = job.pixels - begin;
    Size pixel = blockIdx.y * job.pixels + begin + threadIdx.y;
    channel = (blockIdx.x % bands * blockDim.x + threadIdx.x) * PACK;
    length = left < job.slice_length ? left : job.slice_length, first = pixel * job.channels + channel;
    stride = channel < job.x_channels ? job.x_channels : job.channels - job.x_channels;
    source = (channel < job.x_channels ? job.x + channel : job.skip + (channel - job.x_channels)) + pixel * stride;
  }

  INLINE Values added(const GroupNorm& job) const {
    return load_or_zeros(job.bias, channel) + load_or_zeros(job.shift, blockIdx.y * job.shift_stride + channel);
  }

  INLINE int pixels_of_row(int row) const { return (length - row + (int)blockDim.y - 1) / (int)blockDim.y; }

  // Beyond the slice's end a load repeats the first, since one under a condition would take more registers.
  template <typename Visit>
  INLINE void each_pixel(const GroupNorm& job, Visit visit) const {
    int source_step = blockDim.y * stride, step = blockDim.y * job.channels;
    const Stored* from = source;
    Size at = first;
    ROLLED for (int left = pixels_of_row(threadIdx.y); left > 0; left -= LOADS_IN_FLIGHT) {
      Pack packs[LOADS_IN_FLIGHT];
      UNROLLED for (int i = 0; i < LOADS_IN_FLIGHT; i++) packs[i] = load_pack(from + (i < left ? i * source_step : 0));
      UNROLLED for (int i = 0; i < LOADS_IN_FLIGHT; i++, at += step)
        if (i < left) visit(at, packs[i]);
      from += LOADS_IN_FLIGHT * source_step;
    }
  }
};

// To join moments, a block's threads form `lanes` for each group of its band.
struct Joiners {
  int groups, members, thread, group, lane, lanes, slices;

  INLINE Joiners(const GroupNorm& job) {
    groups = (unsigned)job.groups / (unsigned)job.bands, slices = gridDim.x / (unsigned)job.bands;
    members = blockDim.x * PACK / groups, thread = threadIdx.y * blockDim.x + threadIdx.x;
    group = thread % groups, lane = thread / groups, lanes = blockDim.x * blockDim.y / groups;
  }

  INLINE Moments& moments_of_slice(const GroupNorm& job, int slice) const {
    int first_group = blockIdx.x % (unsigned)job.bands * groups;
    return job.of_slices[((Size)blockIdx.y * slices + slice) * job.groups + first_group + group];
  }

  // Every thread offers a value for each of its channels, and visits its lane's share of its group's.
  template <typename Visit>
  INLINE void exchange(float* offered, Values own, const Place& place, Visit visit) const {
    EACH(i) offered[thread * PACK + i] = own.at[i];
    __syncthreads();
    ROLLED for (int entry = lane; lane < lanes && entry < blockDim.y * members; entry += lanes) {
      int row = entry / members, at = (row * groups + group) * members + entry % members;
      if (int count = place.pixels_of_row(row)) visit(count, offered[at]);
    }
  }

  // The threads of lane 0 get their group's.
  INLINE Moments joined_over_lanes(Moments own) const {
    __shared__ Moments of_threads[NORM_THREADS];
    of_threads[thread] = own;
    ROLLED for (int apart = 1; apart < lanes; apart *= 2) {
      __syncthreads();
      if ((lane & (2 * apart - 1)) == 0 && lane + apart < lanes) {
        own.join(of_threads[thread + apart * groups]);
        of_threads[thread] = own;
      }
    }
    return own;
  }
};

KERNEL(NORM_THREADS, NORM_BLOCKS_PER_SM) group_moments(GroupNorm job) {
  __shared__ float offered[NORM_THREADS * PACK];  // [row][channel]; means and spreads take turns in it
  Place place(job);
  Values means = {}, spreads = {};
  if (int count = place.pixels_of_row(threadIdx.y)) {
    Values origin = load(place.source), sums = {};
    place.each_pixel(job, [&](Size at, Pack pack) {
      if (job.joined) store(job.joined + at, pack);
      EACH(i) {
        float distance = widened(pack.at[i]) - origin.at[i];
        sums.at[i] += distance, spreads.at[i] += distance * distance;
      }
    });
    EACH(i) {
      float distance = __fdividef(sums.at[i], count);
      means.at[i] = origin.at[i] + distance, spreads.at[i] -= sums.at[i] * distance;
    }
    means = means + place.added(job);
  }
  Joiners joiners(job);
  Moments own = {};
  joiners.exchange(offered, means, place, [&](int count, float mean) { own.join({(float)count, mean, 0}); });
  __syncthreads();
  joiners.exchange(offered, spreads, place, [&](int, float spread) { own.spread += spread; });
  own = joiners.joined_over_lanes(own);
  if (joiners.lane == 0) joiners.moments_of_slice(job, blockIdx.x / (unsigned)job.bands) = own;
}

KERNEL(NORM_THREADS, NORM_BLOCKS_PER_SM) group_normalise(GroupNorm job) {
  __shared__ float means[MOST_GROUPS], scales[MOST_GROUPS];
  Joiners joiners(job);
  Moments own = {};
  for (int slice = joiners.lane; joiners.lane < joiners.lanes && slice < joiners.slices; slice += joiners.lanes)
    own.join(joiners.moments_of_slice(job, slice));
  own = joiners.joined_over_lanes(own);
  if (joiners.lane == 0) {
    float variance = own.spread / own.count;
    means[joiners.group] = own.mean, scales[joiners.group] = rsqrtf((variance < 0 ? 0 : variance) + (float)job.eps);
  }
  __syncthreads();
  Place place(job);
  Values centre = place.added(job), scale = load(job.weight + place.channel), offset = load(job.offset + place.channel);
  EACH(i) {
    int group = (threadIdx.x * PACK + i) / joiners.members;
    centre.at[i] = means[group] - centre.at[i], scale.at[i] *= scales[group];
  }
  place.each_pixel(job, [&](Size at, Pack pack) {
    Values values = widened(pack);
    EACH(i) {
      float value = (values.at[i] - centre.at[i]) * scale.at[i] + offset.at[i];
      values.at[i] = job.then_silu ? __fdividef(value, 1 + __expf(-value)) : value;
    }
    store(job.out + at, narrowed(values));
  });
}
