// Card memory, pinned memory, and the copies between them.
//
// PyTorch gets addresses that fault if host code touches them. The bytes lie at a fixed distance from those.
#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "card.h"

namespace {

constexpr size_t kDistance = size_t{1} << 40;
constexpr size_t kGrain = 2 << 20;
constexpr double kCopySeconds = 0.002;
constexpr int kReserved = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

struct Block {
  size_t size;
  int card;
};

char* arena = nullptr;
char* next_address = nullptr;  // addresses are never used twice, so that a stale one faults
size_t used[kCards];
auto& blocks = *new std::map<const char*, Block>;
auto& pinned = *new std::map<const char*, size_t>;

size_t rounded(size_t size) { return (size + kGrain - 1) / kGrain * kGrain; }
bool is_on_card(const void* address) { return arena && address >= arena && address < arena + kDistance; }

char* reserve(size_t size) {
  if (!arena) next_address = arena = static_cast<char*>(mmap(nullptr, 2 * kDistance, PROT_NONE, kReserved, -1, 0));
  char* address = next_address;
  next_address += rounded(size) + kGrain;
  blocks[address] = {size, current_card};
  return address;
}

void map(const char* address, size_t size) {
  mprotect(on_host(address), size, PROT_READ | PROT_WRITE);
  memset(on_host(address), 0xA5, std::min(size, kGrain));  // fresh card memory is not zero
}

void unmap(const char* address, size_t size) { mmap(on_host(address), size, PROT_NONE, kReserved | MAP_FIXED, -1, 0); }

bool is_mapped(const void* address) {
  return msync(reinterpret_cast<void*>(uintptr_t(address) / getpagesize() * getpagesize()), 1, MS_ASYNC) == 0;
}

// The end of the pinned memory that an address lies in, or null.
const char* end_of_pinned(const char* address) {
  auto after = pinned.upper_bound(address);
  if (after == pinned.begin()) return nullptr;
  auto [start, size] = *std::prev(after);
  return address < start + size ? start + size : nullptr;
}

void pin(const char* address, size_t size) {
  pinned[address] = size;
  stand_in_counters.pinned += size;
  stand_in_counters.peak_pinned = std::max(stand_in_counters.peak_pinned, stand_in_counters.pinned);
}

int unpin(const char* address) {
  auto found = pinned.extract(address);
  if (!found) return fail(cudaErrorHostMemoryNotRegistered);
  if (!is_mapped(address)) report_mistake("memory was unmapped while it was pinned");
  for (const Access& access : machine.accesses) {
    bool is_in_use = !stand_in_counters.has_failed && access.span.overlaps({address, found.mapped()});
    if (is_in_use) report_mistake("memory was unpinned under a " + access.what);
  }
  for (int card = 0; card < kCards; ++card) host_waits_for_card(card);
  stand_in_counters.pinned -= found.mapped();
  return cudaSuccess;
}

void count_copy(Stream* stream, const char* to, size_t size) {
  if (is_on_card(to)) {
    stand_in_counters.bytes_to_card += size;
    return;
  }
  stand_in_counters.bytes_to_host += size;
  stream->bytes_in_a_row += size;
  stand_in_counters.most_bytes_in_a_row = std::max(stand_in_counters.most_bytes_in_a_row, stream->bytes_in_a_row);
}

}  // namespace

int card_of(const void* address) {
  return is_on_card(address) ? std::prev(blocks.upper_bound(static_cast<const char*>(address)))->second.card : -1;
}

char* on_host(const void* address) { return (char*)address + (is_on_card(address) ? kDistance : 0); }

extern "C" {

char* stand_in_on_host(const void* address) { return on_host(address); }

int cudaMemGetInfo(size_t* free, size_t* total) {
  Call call;
  *total = kCardBytes;
  *free = kCardBytes - used[current_card];
  return cudaSuccess;
}

int cudaMalloc(char** address, size_t size) {
  Call call;
  if (int error = refusal(__func__)) return error;
  if (size > kCardBytes - used[current_card]) return fail(cudaErrorMemoryAllocation);
  used[current_card] += size;
  map(*address = reserve(size), size);
  return cudaSuccess;
}

int cudaFree(char* address) {
  Call call;
  if (int error = refusal(__func__)) return error;
  if (!address) return cudaSuccess;
  Block block = blocks.extract(address).mapped();
  host_waits_for_card(block.card);
  used[block.card] -= block.size;
  unmap(address, block.size);
  return cudaSuccess;
}

int cudaHostRegister(char* address, size_t size, unsigned) {
  Call call;
  if (stand_in_counters.has_failed) return fail(cudaErrorIllegalAddress);
  if (!size || !is_mapped(address)) return fail(cudaErrorInvalidValue);
  for (auto [start, length] : pinned) {
    if (Span{start, length}.overlaps({address, size})) return fail(cudaErrorHostMemoryAlreadyRegistered);
  }
  pin(address, size);
  return cudaSuccess;
}

int cudaHostUnregister(char* address) {
  Call call;
  return unpin(address);
}

int cudaHostAlloc(char** address, size_t size, unsigned) {
  Call call;
  pin(*address = static_cast<char*>(aligned_alloc(512, rounded(size))), size);
  return cudaSuccess;
}

int cudaFreeHost(char* address) {
  Call call;
  int error = unpin(address);
  free(address);
  return error;
}

int cudaPointerGetAttributes(cudaPointerAttributes* attributes, char* address) {
  Call call;
  *attributes = {};
  attributes->type = end_of_pinned(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  attributes->device = current_card;
  attributes->devicePointer = address;
  if (is_on_card(address)) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = card_of(address);
  }
  return cudaSuccess;
}

// A copy to or from pageable memory has used that memory by the time it returns. A pinned one is put off.
int cudaMemcpyAsync(char* to, const char* from, size_t size, int, void* handle) {
  Call call;
  if (stand_in_counters.has_failed) return fail(cudaErrorIllegalAddress);
  if (!size) return cudaSuccess;
  Stream* stream = stream_of(handle);
  if (is_on_card(to) && is_on_card(from)) {
    start_at_once(stream, {{from, size, false}, {to, size, true}}, "copy on the card");
    memmove(on_host(to), on_host(from), size);
    return cudaSuccess;
  }
  const char* host = is_on_card(to) ? from : to;
  const char* pinned_end = end_of_pinned(host);
  if (pinned_end && host + size > pinned_end) return fail(cudaErrorInvalidValue);
  const char* what = host == to ? "copy to the host" : "copy to the card";
  count_copy(stream, to, size);
  enqueue(stream, [=] { memmove(on_host(to), on_host(from), size); });
  note_access(stream, {from, size, false}, what);
  note_access(stream, {to, size, true}, what);
  stream->busy_until = std::max(stream->busy_until, now() + kCopySeconds);
  if (!pinned_end) {
    stand_in_counters.pageable_bytes += size;
    host == to ? host_waits_for(stream->clock) : run_until(stream->clock);
  }
  return cudaSuccess;
}

int cudaMemcpyPeerAsync(char* to, int, const char* from, int, size_t size, void* stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

int cudaMemsetAsync(char* to, int value, size_t size, void* stream) {
  Call call;
  enqueue(stream_of(stream), [=] { memset(on_host(to), value, size); });
  note_access(stream_of(stream), {to, size, true}, "memset");
  return cudaSuccess;
}

// The driver's calls for the allocator's expandable segments.

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr, unsigned long long) {
  Call call;
  *address = CUdeviceptr(reserve(size));
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* where,
                     unsigned long long) {
  Call call;
  int card = where->location.id;
  if (size > kCardBytes - used[card]) return CUDA_ERROR_OUT_OF_MEMORY;
  used[card] += size;
  *handle = CUmemGenericAllocationHandle(new Block{size, card});
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  Call call;
  auto block = reinterpret_cast<Block*>(handle);
  used[block->card] -= block->size;
  delete block;
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t, CUmemGenericAllocationHandle, unsigned long long) {
  map(reinterpret_cast<char*>(address), size);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  unmap(reinterpret_cast<char*>(address), size);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr, size_t) { return CUDA_SUCCESS; }
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) { return CUDA_SUCCESS; }

}  // extern "C"
