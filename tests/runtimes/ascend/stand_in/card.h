// What the parts of the stand-in share.
#pragma once
#include <cstdint>
#include <functional>
#include <mutex>

// The tests read and set these. `controls.py` takes its fields from here, so each is an int64_t on a line of its own.
struct Controls {
  // Counters
  int64_t pinned_bytes;          // allocated or registered
  int64_t peak_pinned_bytes;
  int64_t bytes_to_host;         // of all copies between host and card
  int64_t bytes_to_card;
  int64_t pageable_bytes;        // the part of those whose host side was not pinned
  int64_t bytes_in_flight;       // handed to the copy engine, but not yet moved
  int64_t peak_bytes_in_flight;
  int64_t bytes_within_card;     // written by copy operators
  int64_t stream_waits;
  int64_t opened_cards;          // a bit for each
  int64_t calls_without_device;  // from threads that have set none
  int64_t communicators;         // that HCCL has made and not destroyed
  // Switches
  int64_t refuses_pinning;
  int64_t feigns_pinning;    // reports success, but leaves the memory pageable
  int64_t is_busy;           // no event passes just because it is asked about, and large blocking reads wait
  int64_t sums_saturate;     // instead of wrapping round
  int64_t failing_launches;  // so many operators are refused
  int64_t failing_reads;     // so many large blocking reads fail
  int64_t has_failed;        // as after a kernel's fault: queued work is dropped, and every wait reports an error
};
extern "C" Controls controls;

constexpr int kOk = 0, kInvalid = 107000, kNoContext = 107002, kReportTimeout = 107012, kUnsupported = 161002,
              kOutOfMemory = 207001, kKernelFault = 507015;
constexpr int kCards = 8;

// One lock guards everything. State is never destroyed, because the frameworks still call in while the process exits.
extern std::recursive_mutex &big_lock;
using Locked = std::lock_guard<std::recursive_mutex>;

// The card that the calling thread works on, or -1 if it has none.
int current_card();

// Queues work on a stream. It runs only once something waits for it. `crossing` is how many bytes it copies to or
// from the host.
int enqueue(void *stream, std::function<void()> work, int64_t crossing = 0);
int drain(void *stream);
void add_in_flight(int64_t bytes);

// Card addresses fault on the host. This gives the second mapping of the same bytes, which only the stand-in uses.
char *reachable(const void *address);
