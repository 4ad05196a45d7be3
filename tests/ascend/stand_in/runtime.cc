// Memory, streams and events, as late and as unforgiving as a real card is allowed to be.
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "card.h"

Controls controls;

namespace {

constexpr size_t kCardBytes = size_t{16} << 30;
constexpr int kOk = 0, kOutOfMemory = 207001, kInvalid = 107000, kReportTimeout = 107012;

struct Stream {
  std::deque<std::function<void()>> queue;
  uint64_t queued = 0, done = 0;

  void run_until(uint64_t position) {
    while (done < position && !queue.empty()) {
      auto work = std::move(queue.front());
      queue.pop_front();
      work();
      ++done;
    }
  }
};

struct Event {
  Stream *stream = nullptr;
  uint64_t position = 0;
  int queries = 0;

  bool has_passed() const { return !stream || stream->done >= position; }
  void force() const {
    if (stream) stream->run_until(position);
  }
};

// Never destroyed, because MindSpore still calls in while the process exits.
struct Card {
  std::recursive_mutex mutex;
  char *forbidden, *open;
  size_t used = 0;
  std::map<const char *, size_t> pinned;
  std::vector<Stream *> streams{new Stream};
  std::deque<std::function<void()>> callbacks;
  std::condition_variable_any has_callbacks;

  Card() {
    int file = memfd_create("card", MFD_CLOEXEC);
    if (ftruncate(file, kCardBytes)) abort();
    forbidden = static_cast<char *>(mmap(nullptr, kCardBytes, PROT_NONE, MAP_SHARED, file, 0));
    open = static_cast<char *>(mmap(nullptr, kCardBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    close(file);
  }
} &card = *new Card;

using Locked = std::lock_guard<std::recursive_mutex>;

Stream &stream_of(void *handle) { return handle ? *static_cast<Stream *>(handle) : *card.streams[0]; }

bool is_on_card(const void *address) { return address >= card.forbidden && address < card.forbidden + kCardBytes; }

bool is_pinned(const void *address, size_t count) {
  auto after = card.pinned.upper_bound(static_cast<const char *>(address));
  if (after == card.pinned.begin()) return false;
  auto [start, size] = *--after;
  return static_cast<const char *>(address) + count <= start + size;
}

int drain(void *stream) {
  Locked locked(card.mutex);
  stream_of(stream).run_until(stream_of(stream).queued);
  return kOk;
}

int create_stream(void **stream) {
  Locked locked(card.mutex);
  *stream = card.streams.emplace_back(new Stream);
  return kOk;
}

int create_event(Event **event) {
  *event = new Event;
  return kOk;
}

}  // namespace

void enqueue(void *handle, std::function<void()> work) {
  Locked locked(card.mutex);
  stream_of(handle).queue.push_back(std::move(work));
  ++stream_of(handle).queued;
}

char *reachable(const void *address) {
  char *bytes = const_cast<char *>(static_cast<const char *>(address));
  return is_on_card(address) ? card.open + (bytes - card.forbidden) : bytes;
}

// The plugin registers its error texts here as it loads.
namespace ge {
struct StatusFactory {
  std::map<uint32_t, std::string> descriptions;
  static StatusFactory *Instance();
};
StatusFactory *StatusFactory::Instance() {
  static StatusFactory *only = new StatusFactory;
  return only;
}
}  // namespace ge

extern "C" {

const char *aclrtGetSocName() { return "Ascend910B1"; }
const char *aclGetRecentErrMsg() { return "the stand-in card refused"; }
int aclrtGetDeviceCount(uint32_t *count) { return *count = 8, kOk; }
int aclrtGetDevice(int32_t *device) { return *device = 0, kOk; }
int aclrtCreateContext(void **context, int32_t) { return *context = &card, kOk; }
int aclrtGetCurrentContext(void **context) { return *context = &card, kOk; }
int aclrtGetMemInfo(int, size_t *free, size_t *total) { return *free = *total = kCardBytes / 2, kOk; }

// Memory

int aclrtMalloc(void **address, size_t count, int) {
  Locked locked(card.mutex);
  if (count > kCardBytes - card.used) return kOutOfMemory;
  *address = card.forbidden + card.used;
  card.used += (count + 511) / 512 * 512;
  return kOk;
}

int aclrtMallocAlign32(void **address, size_t count, int policy) { return aclrtMalloc(address, count, policy); }

// CANN promises an alignment of only 64 bytes.
int aclrtMallocHost(void **address, size_t count) {
  Locked locked(card.mutex);
  if (!count) return kInvalid;
  if (controls.refuses_pinning) return kOutOfMemory;
  void *pages = mmap(nullptr, count + 64, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return kOutOfMemory;
  *address = static_cast<char *>(pages) + 64;
  card.pinned[static_cast<char *>(*address)] = count;
  controls.pinned_bytes += count;
  controls.peak_pinned_bytes = std::max(controls.peak_pinned_bytes, controls.pinned_bytes);
  return kOk;
}

// The addresses are never used again, so a copy that is still queued for them faults.
int aclrtFreeHost(char *address) {
  Locked locked(card.mutex);
  auto block = card.pinned.extract(address);
  if (!block) return kInvalid;
  controls.pinned_bytes -= block.mapped();
  mmap(address - 64, block.mapped() + 64, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  return kOk;
}

// As on a real card, this does not wait for any stream.
int aclrtMemcpy(void *target, size_t room, const void *source, size_t count, int) {
  Locked locked(card.mutex);
  if (count > room) return kInvalid;
  if (is_on_card(target) != is_on_card(source)) controls.blocking_bytes += count;
  memmove(reachable(target), reachable(source), count);
  return kOk;
}

int aclrtMemcpyAsync(void *target, size_t room, const void *source, size_t count, int kind, void *stream) {
  Locked locked(card.mutex);
  if (count > room) return kInvalid;
  bool to_card = is_on_card(target), from_card = is_on_card(source);
  if (!(to_card || is_pinned(target, count)) || !(from_card || is_pinned(source, count))) {
    drain(stream);
    return aclrtMemcpy(target, room, source, count, kind);
  }
  size_t crossing = to_card == from_card ? 0 : count;
  (to_card ? controls.queued_to_card : controls.queued_to_host) += crossing;
  controls.bytes_in_flight += crossing;
  enqueue(stream, [=] {
    memmove(reachable(target), reachable(source), count);
    controls.bytes_in_flight -= crossing;
  });
  return kOk;
}

int aclrtMemset(void *target, size_t, int32_t value, size_t count) {
  memset(reachable(target), value, count);
  return kOk;
}

int aclrtMemsetAsync(void *target, size_t room, int32_t value, size_t count, void *stream) {
  enqueue(stream, [=] { aclrtMemset(target, room, value, count); });
  return kOk;
}

// Streams

int aclrtCreateStream(void **stream) { return create_stream(stream); }
int aclrtCreateStreamWithConfig(void **stream, uint32_t, uint32_t) { return create_stream(stream); }
int aclrtSynchronizeStream(void *stream) { return drain(stream); }
int aclrtSynchronizeStreamWithTimeout(void *stream, int32_t) { return drain(stream); }

int aclrtSynchronizeDeviceWithTimeout(int32_t) {
  Locked locked(card.mutex);
  for (Stream *stream : card.streams) drain(stream);
  return kOk;
}

int aclrtStreamQuery(void *stream, int *is_unfinished) {
  Locked locked(card.mutex);
  return *is_unfinished = !stream_of(stream).queue.empty(), kOk;
}

int aclrtLaunchCallback(void (*callback)(void *), void *argument, int, void *stream) {
  enqueue(stream, [=] {
    card.callbacks.push_back([=] { callback(argument); });
    card.has_callbacks.notify_one();
  });
  return kOk;
}

int aclrtProcessReport(int32_t) {
  std::unique_lock locked(card.mutex);
  auto any = [] { return !card.callbacks.empty(); };
  if (!card.has_callbacks.wait_for(locked, std::chrono::milliseconds(50), any)) return kReportTimeout;
  auto callback = std::move(card.callbacks.front());
  card.callbacks.pop_front();
  locked.unlock();
  callback();
  return kOk;
}

// Events

int aclrtCreateEventWithFlag(Event **event, uint32_t) { return create_event(event); }
int aclrtCreateEventExWithFlag(Event **event, uint32_t) { return create_event(event); }

int aclrtRecordEvent(Event *event, void *stream) {
  Locked locked(card.mutex);
  *event = Event{&stream_of(stream), stream_of(stream).queued};
  return kOk;
}

int aclrtStreamWaitEvent(void *stream, Event *event) {
  Locked locked(card.mutex);
  enqueue(stream, [as_recorded = *event] { as_recorded.force(); });
  return kOk;
}

int aclrtSynchronizeEvent(Event *event) {
  Locked locked(card.mutex);
  event->force();
  return kOk;
}

// Only a caller that keeps asking sees the event pass.
int aclrtQueryEventStatus(Event *event, int *has_passed) {
  Locked locked(card.mutex);
  if (!controls.is_busy && ++event->queries > 2) event->force();
  return *has_passed = event->has_passed(), kOk;
}

}  // extern "C"
