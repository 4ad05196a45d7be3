// The state of the stand-in cards, which one lock guards.
//
// Copies are queued on streams, and run as late as CUDA would allow: when the host waits, or a kernel needs their
// bytes. So a missing wait gives stale bytes. It is also reported, as a race, since every stream has a vector clock.
#pragma once

#include <driver_types.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

constexpr int kCards = 4;

struct Stream;
using Clock = std::map<Stream*, uint64_t>;  // how much of each stream's work comes before some point

struct Stream {
  int card;
  int priority = 0;
  std::deque<std::function<void()>> queue;
  uint64_t done = 0;
  Clock clock;
  double busy_until = 0;       // before this time, a query answers "not ready"
  int64_t bytes_in_a_row = 0;  // copied to the host since the last kernel
};

// Memory that a copy or a kernel uses.
struct Span {
  const char* start;
  size_t size;
  bool is_written;

  bool overlaps(const Span& other) const { return start < other.start + other.size && other.start < start + size; }
};

struct Access {
  Span span;
  Stream* stream;
  uint64_t turn;
  std::string what;
};

// controls.py has the same fields.
struct Counters {
  int64_t mistakes;  // races and misuses, each of which is also printed
  int64_t bytes_to_host;
  int64_t bytes_to_card;
  int64_t pageable_bytes;
  int64_t most_bytes_in_a_row;  // that one stream has copied to the host with no kernel between
  int64_t pinned;
  int64_t peak_pinned;
  int64_t has_failed;  // set by a test: as after a kernel's illegal access, nothing runs and every wait says so
};

struct Machine {
  std::recursive_mutex lock;
  std::vector<Stream*> streams;
  std::vector<Access> accesses;  // those that the host has not waited for
  Clock host;
  bool is_open[kCards] = {};
  Stream* capturing = nullptr;
  bool capture_is_global = false;
  bool capture_is_broken = false;
};

extern Machine& machine;
extern "C" Counters stand_in_counters;
extern thread_local int current_card;

// Holds the lock during a call. As in CUDA, a call opens the thread's current card.
struct Call {
  Call();
  std::lock_guard<std::recursive_mutex> locked;
};

int fail(int error);  // which `cudaGetLastError` then returns
void report_mistake(const std::string& text);
double now();

// The error for a call that allocates, waits or queries, if the card has failed or a graph's capture forbids it.
int refusal(const char* call);

Stream* stream_of(void* handle);
void enqueue(Stream* stream, std::function<void()> work);
void note_access(Stream* stream, Span span, const std::string& what);
void run_until(Clock clock);
void host_waits_for(const Clock& clock);
void host_waits_for_card(int card);

// Work within a card runs at once, after the earlier work that uses the same memory. `name` is for reports.
void start_at_once(Stream* stream, const std::vector<Span>& spans, const char* name);
void start_kernel(void* stream, const std::vector<Span>& spans, const char* name);

constexpr size_t kCardBytes = size_t{4} << 30;
int card_of(const void* address);    // -1 for host memory
char* on_host(const void* address);  // where the bytes of an address on a card really are
