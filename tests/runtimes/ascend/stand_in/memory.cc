// The cards' memory, pinned host memory, and copies.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "card.h"

namespace {

constexpr size_t kCardBytes = size_t{16} << 30, kAllBytes = kCards * kCardBytes;
constexpr size_t kHostAlignment = 64;  // all that CANN promises
constexpr size_t kLargeRead = 64 << 10;
constexpr uint32_t kRegisterMapped = 2;
enum Location : uint32_t { kPinned, kOnCard, kPageable };

struct Block {
  size_t size;
  bool is_registered, is_feigned;
};

struct Memory {
  char *forbidden, *open;
  size_t used[kCards] = {};
  std::map<const char *, Block> blocks;

  Memory() {
    int file = memfd_create("cards", MFD_CLOEXEC);
    if (ftruncate(file, kAllBytes)) abort();
    forbidden = static_cast<char *>(mmap(nullptr, kAllBytes, PROT_NONE, MAP_SHARED, file, 0));
    open = static_cast<char *>(mmap(nullptr, kAllBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    close(file);
  }
};

// Made at first use, so that processes that were forked before then do not share their cards.
Memory &memory() {
  static Memory *only = new Memory;
  return *only;
}

bool is_on_card(const void *address) {
  return address >= memory().forbidden && address < memory().forbidden + kAllBytes;
}

bool is_pinned(const void *address, size_t count) {
  auto after = memory().blocks.upper_bound(static_cast<const char *>(address));
  if (after == memory().blocks.begin()) return false;
  auto [start, block] = *--after;
  return !block.is_feigned && static_cast<const char *>(address) + count <= start + block.size;
}

int may_pin(size_t count) {
  if (current_card() < 0) return kNoContext;
  if (!count) return kInvalid;
  return controls.refuses_pinning ? kOutOfMemory : kOk;
}

void add_block(const char *address, size_t count, bool is_registered) {
  memory().blocks[address] = {count, is_registered, controls.feigns_pinning != 0};
  controls.pinned_bytes += count;
  controls.peak_pinned_bytes = std::max(controls.peak_pinned_bytes, controls.pinned_bytes);
}

// Returns the block's size, or 0 if there is none of this kind.
size_t remove_block(const char *address, bool is_registered) {
  auto found = memory().blocks.find(address);
  if (current_card() < 0 || found == memory().blocks.end() || found->second.is_registered != is_registered) return 0;
  size_t size = found->second.size;
  memory().blocks.erase(found);
  controls.pinned_bytes -= size;
  return size;
}

bool touches_pageable(void *target, const void *source, size_t count) {
  return !(is_on_card(target) || is_pinned(target, count)) || !(is_on_card(source) || is_pinned(source, count));
}

// Counts a copy, and returns how many of its bytes cross between host and card.
int64_t count_copy(void *target, const void *source, size_t count) {
  if (is_on_card(target) == is_on_card(source)) return 0;
  (is_on_card(target) ? controls.bytes_to_card : controls.bytes_to_host) += count;
  if (touches_pageable(target, source, count)) controls.pageable_bytes += count;
  return count;
}

}  // namespace

char *reachable(const void *address) {
  char *bytes = const_cast<char *>(static_cast<const char *>(address));
  return is_on_card(address) ? memory().open + (bytes - memory().forbidden) : bytes;
}

extern "C" {

int aclrtGetMemInfo(int, size_t *free, size_t *total) { return *free = *total = kCardBytes / 2, kOk; }

int aclrtMalloc(void **address, size_t count, int) {
  Locked locked(big_lock);
  int card = current_card();
  if (card < 0) return kNoContext;
  if (count > kCardBytes - memory().used[card]) return kOutOfMemory;
  *address = memory().forbidden + card * kCardBytes + memory().used[card];
  memory().used[card] += (count + 511) / 512 * 512;
  return kOk;
}

int aclrtMallocAlign32(void **address, size_t count, int policy) { return aclrtMalloc(address, count, policy); }

// Pinned memory

int aclrtMallocHost(char **address, size_t count) {
  Locked locked(big_lock);
  if (int error = may_pin(count)) return error;
  void *pages = mmap(nullptr, count + kHostAlignment, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return kOutOfMemory;
  *address = static_cast<char *>(pages) + kHostAlignment;
  add_block(*address, count, false);
  return kOk;
}

int aclrtMallocHostWithCfg(char **address, size_t count, void *) { return aclrtMallocHost(address, count); }

// The addresses are never used again, so a copy that is still queued for them faults.
int aclrtFreeHost(char *address) {
  Locked locked(big_lock);
  size_t size = remove_block(address, false);
  if (!size) return kInvalid;
  mmap(address - kHostAlignment, size + kHostAlignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  return kOk;
}

// As on most drivers, memory that is not also mapped to the card stays pageable.
int aclrtHostRegisterV2(char *address, uint64_t count, uint32_t flags) {
  Locked locked(big_lock);
  if (int error = may_pin(count)) return error;
  if (msync(address, count, MS_ASYNC) || is_pinned(address, 1)) return kInvalid;  // misaligned, unmapped or taken
  add_block(address, count, true);
  memory().blocks[address].is_feigned |= !(flags & kRegisterMapped);
  return kOk;
}

// Memory that was unmapped first stays on the books, where a test finds it.
int aclrtHostUnregister(char *address) {
  Locked locked(big_lock);
  return !msync(address, 1, MS_ASYNC) && remove_block(address, true) ? kOk : kInvalid;
}

int aclrtPointerGetAttributes(const void *address, uint32_t *attributes) {
  Locked locked(big_lock);
  attributes[1] = is_on_card(address) ? kOnCard : is_pinned(address, 1) ? kPinned : kPageable;
  return kOk;
}

// Copies

// As on a real card, this does not wait for any stream.
int aclrtMemcpy(void *target, size_t room, const void *source, size_t count, int) {
  std::unique_lock locked(big_lock);
  if (current_card() < 0) return kNoContext;
  if (count > room) return kInvalid;
  bool is_large_read = count >= kLargeRead && is_on_card(source) && !is_on_card(target);
  if (is_large_read && controls.failing_reads) return --controls.failing_reads, kKernelFault;
  int64_t crossing = count_copy(target, source, count);
  add_in_flight(crossing);
  while (is_large_read && controls.is_busy) {
    locked.unlock();
    usleep(1000);
    locked.lock();
  }
  memmove(reachable(target), reachable(source), count);
  add_in_flight(-crossing);
  return kOk;
}

int aclrtMemcpyAsync(void *target, size_t room, const void *source, size_t count, int, void *stream) {
  Locked locked(big_lock);
  if (current_card() < 0) return kNoContext;
  if (count > room) return kInvalid;
  auto copy = [=] { memmove(reachable(target), reachable(source), count); };
  enqueue(stream, copy, count_copy(target, source, count));
  return touches_pageable(target, source, count) ? drain(stream) : kOk;
}

int aclrtMemcpyAsyncWithCondition(void *target, size_t room, const void *source, size_t count, int kind, void *stream) {
  return aclrtMemcpyAsync(target, room, source, count, kind, stream);
}

int aclrtMemcpyBatch(void **targets, size_t *rooms, void **sources, size_t *counts, size_t copies) {
  for (size_t n = 0; n < copies; ++n)
    if (int error = aclrtMemcpy(targets[n], rooms[n], sources[n], counts[n], 0)) return error;
  return kOk;
}

int aclrtMemcpyBatchAsync(void **targets, size_t *rooms, void **sources, size_t *counts, size_t copies, void *,
                          size_t *, size_t, size_t *, void *stream) {
  for (size_t n = 0; n < copies; ++n)
    if (int error = aclrtMemcpyAsync(targets[n], rooms[n], sources[n], counts[n], 0, stream)) return error;
  return kOk;
}

int aclrtMemset(void *target, size_t, int32_t value, size_t count) {
  memset(reachable(target), value, count);
  return kOk;
}

int aclrtMemsetAsync(void *target, size_t room, int32_t value, size_t count, void *stream) {
  return enqueue(stream, [=] { aclrtMemset(target, room, value, count); });
}

}  // extern "C"
