// Shares tasks among torch's own OpenMP threads. A second pool would fight those for the cores while they spin.
#pragma once

#include "vectors.h"

// Each calls member(data) on all of torch's threads, and waits for them.
#if defined(_WIN32)
struct OpenMpLocation {
  int32_t reserved, flags, more_reserved[2];
  const char* source;
};
typedef void (*OpenMpMember)(int32_t* thread, int32_t* rank, void (*)(void*), void*);
typedef void (*OpenMpEntry)(OpenMpLocation*, int32_t arguments, OpenMpMember, ...);  // __kmpc_fork_call

// The team has the size that OpenMP keeps for this thread, which is what torch.get_num_threads() reads.
INLINE void on_all_threads(OpenMpEntry entry, void (*member)(void*), void* data, Size) {
  constexpr int32_t KMP_IDENT_KMPC = 2;
  static OpenMpLocation here{0, KMP_IDENT_KMPC, {}, ";unknown;unknown;0;0;;"};
  entry(&here, 2, [](int32_t*, int32_t*, void (*member)(void*), void* data) { member(data); }, member, data);
}
#else
typedef void (*OpenMpEntry)(void (*)(void*), void*, unsigned threads, unsigned flags);  // GOMP_parallel

INLINE void on_all_threads(OpenMpEntry entry, void (*member)(void*), void* data, Size threads) {
  entry(member, data, threads, 0);
}
#endif

struct Team {
  OpenMpEntry entry;
  Size threads;
  float* scratch;
  Size scratch_size;

  // Calls work(task, scratch) for each task. If the scratch is too small, does nothing and returns the size to bring.
  template <typename Work>
  Size run(Size tasks, Size scratch_each, const Work& work) const {
    scratch_each = rounded_up(scratch_each, 16);
    Size members = smaller(threads, tasks);
    if (members * scratch_each > scratch_size) return members * scratch_each;
    struct Job {
      const Work& work;
      float* scratch;
      Size scratch_each, tasks, members, joined, taken;
    } job{work, scratch, scratch_each, tasks, members, 0, 0};
    auto member = [](void* data) {
      Job& job = *static_cast<Job*>(data);
      Size rank = __atomic_fetch_add(&job.joined, 1, __ATOMIC_RELAXED);
      if (rank >= job.members) return;
      for (Size task; (task = __atomic_fetch_add(&job.taken, 1, __ATOMIC_RELAXED)) < job.tasks;)
        job.work(task, job.scratch + rank * job.scratch_each);
    };
    // Always all of them, because OpenMP ends the threads that a smaller team leaves out.
    if (members > 1) on_all_threads(entry, member, &job, threads);
    else member(&job);
    return 0;
  }
};
