#include "team.h"

struct Cube {
  float* out;
  const float* x;
  Size count;
};

extern "C" Size cube(const Team&, const Cube& job) {
  for (Size at = 0; at < job.count; at++) job.out[at] = job.x[at] * job.x[at] * job.x[at];
  return 0;
}

extern "C" Size crash(const Team&, const Cube& job) { __builtin_trap(); }
