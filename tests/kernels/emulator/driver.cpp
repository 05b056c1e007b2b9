// Stands in for NVIDIA's driver. A module is a shared library of kernels, compiled so that each access comes here first.

#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <stdio.h>
#include <ucontext.h>

#include <string>
#include <unordered_set>
#include <vector>

#include "device.h"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {
constexpr int MOST_THREADS = 1024, STACK = 32 << 10, WARP = 32, SECTOR = 32;
enum Status { FINE, INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_FOUND = 500, FAULT = 700 };
enum State { READY, AT_BARRIER, AT_SHUFFLE, DONE };
struct Range {
  uintptr_t begin, end;
};

alignas(64) char stacks[MOST_THREADS][STACK];
ucontext_t scheduler, fibres[MOST_THREADS];
State states[MOST_THREADS];
unsigned long long offered[2][MOST_THREADS];
int shuffles[MOST_THREADS], current, contexts;
std::vector<Range> operands, statics;
const char* fault;
bool runs_backwards, runs_the_last_block_only;
void (*kernel)(const void*);
const void* parameter;
Range watched;
std::unordered_set<uintptr_t> sectors_of_block;  // those of `watched` that it has touched
uint64_t bytes_fetched;

void wait(State state) {
  states[current] = state;
  swapcontext(&fibres[current], &scheduler);
}

void fail(const char* why) {
  fault = why;
  wait(DONE);
}

bool holds(const std::vector<Range>& ranges, uintptr_t at, size_t size) {
  for (const Range& range : ranges)
    if (at >= range.begin && at + size <= range.end) return true;
  return false;
}

void check(uintptr_t at, size_t size) {
  for (uintptr_t byte = at; byte >= watched.begin && byte < watched.end && byte < at + size; byte += SECTOR)
    if (sectors_of_block.insert(byte / SECTOR).second) bytes_fetched += SECTOR;
  uintptr_t stack = (uintptr_t)stacks[current];
  if ((at >= stack && at + size <= stack + STACK) || holds(operands, at, size) || holds(statics, at, size)) return;
  fail("an access outside the operands");
}

void run_thread() {
  kernel(parameter);
  wait(DONE);
}

// Wakes those of these threads that wait in this state, if all of them do.
bool release(int first, int last, State state) {
  for (int i = first; i < last; i++)
    if (states[i] != state) return false;
  for (int i = first; i < last; i++) states[i] = READY;
  return true;
}

void run_block(int threads) {
  sectors_of_block.clear();
  for (int i = 0; i < threads; i++) {
    getcontext(&fibres[i]);
    fibres[i].uc_stack = {stacks[i], 0, STACK};
    makecontext(&fibres[i], run_thread, 0);
    states[i] = READY, shuffles[i] = 0;
  }
  for (bool moves = true; moves && !fault;) {
    for (int turn = 0; turn < threads && !fault; turn++) {
      current = runs_backwards ? threads - 1 - turn : turn;
      threadIdx = {current % blockDim.x, current / blockDim.x};
      if (states[current] == READY) swapcontext(&scheduler, &fibres[current]);
    }
    moves = release(0, threads, AT_BARRIER);
    for (int first = 0; first + WARP <= threads; first += WARP) moves |= release(first, first + WARP, AT_SHUFFLE);
  }
  if (!fault && !release(0, threads, DONE)) fault = "only some threads reached a barrier or a shuffle";
}

int note_segments(dl_phdr_info* library, size_t, void* path) {
  for (int i = 0; library->dlpi_name == std::string((char*)path) && i < library->dlpi_phnum; i++) {
    uintptr_t begin = library->dlpi_addr + library->dlpi_phdr[i].p_vaddr;
    statics.push_back({begin, begin + library->dlpi_phdr[i].p_memsz});
  }
  return 0;
}
}  // namespace

void __syncthreads() { wait(AT_BARRIER); }

unsigned long long exchanged(unsigned long long own, int distance) {
  int side = shuffles[current]++ % 2;
  offered[side][current] = own;
  wait(AT_SHUFFLE);
  return offered[side][current ^ distance];
}

extern "C" {
#define CHECKED(size)                                             \
  void __asan_load##size##_noabort(uintptr_t at) { check(at, size); } \
  void __asan_store##size##_noabort(uintptr_t at) { check(at, size); }
CHECKED(1) CHECKED(2) CHECKED(4) CHECKED(8) CHECKED(16)
void __asan_loadN_noabort(uintptr_t at, size_t size) { check(at, size); }
void __asan_storeN_noabort(uintptr_t at, size_t size) { check(at, size); }
void __asan_handle_no_return() {}
void __ubsan_handle_out_of_bounds() { fail("an index outside an array"); }
void __ubsan_handle_type_mismatch_v1() { fail("a misaligned access"); }
void __ubsan_handle_add_overflow() { fail("an integer overflowed"); }
void __ubsan_handle_sub_overflow() { fail("an integer overflowed"); }
void __ubsan_handle_mul_overflow() { fail("an integer overflowed"); }
void __ubsan_handle_negate_overflow() { fail("an integer overflowed"); }
void __ubsan_handle_divrem_overflow() { fail("an integer overflowed"); }

void prepare(const Range* ranges, int count, bool backwards, bool last_block_only) {
  operands.assign(ranges, ranges + count), runs_backwards = backwards, runs_the_last_block_only = last_block_only;
}
void watch(const Range* range) { watched = *range, bytes_fetched = 0; }
uint64_t watched_bytes() { return bytes_fetched; }
const char* last_fault() { return fault; }

int cuInit(unsigned) { return FINE; }
int cuDriverGetVersion(int* version) { return *version = 12010, FINE; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, FINE; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &contexts, FINE; }
int cuDeviceGraphMemTrim(int) { return FINE; }
int cuCtxPushCurrent_v2(void* context) { return context == &contexts && !contexts++ ? FINE : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(void** context) { return *context = &contexts, contexts-- ? FINE : INVALID_CONTEXT; }

int cuModuleLoadData(void** module, char* path) {
  if (!contexts) return INVALID_CONTEXT;
  if (!(*module = dlopen(path, RTLD_NOW))) return INVALID_VALUE;
  dl_iterate_phdr(note_segments, path);
  for (Index* index : {&threadIdx, &blockIdx, &blockDim, &gridDim})
    statics.push_back({(uintptr_t)index, (uintptr_t)(index + 1)});
  return FINE;
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  return (*function = dlsym(module, (std::string("run_") + name).c_str())) ? FINE : NOT_FOUND;
}

int cuLaunchKernel(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, void*, void** parameters, void** extra) {
  if (!contexts) return INVALID_CONTEXT;
  if (!grid_x || !grid_y || grid_y > 65535 || grid_z != 1 || block_z != 1 || shared_bytes || extra) return INVALID_VALUE;
  if (!block_x || !block_y || block_x * block_y > MOST_THREADS) return INVALID_VALUE;
  kernel = (decltype(kernel))function, parameter = parameters[0], fault = nullptr;
  gridDim = {grid_x, grid_y}, blockDim = {block_x, block_y};
  for (uint64_t all = (uint64_t)grid_x * grid_y, at = runs_the_last_block_only ? all - 1 : 0; at < all && !fault; at++) {
    uint64_t block = runs_backwards ? all - 1 - at : at;
    blockIdx = {unsigned(block % grid_x), unsigned(block / grid_x)};
    run_block(block_x * block_y);
  }
  return fault ? FAULT : FINE;
}
}
