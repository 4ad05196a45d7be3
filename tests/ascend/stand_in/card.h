// What the stand-in's runtime and its operators share.
#pragma once
#include <cstdint>
#include <functional>

// Queues work on a stream. It runs only once something waits for it.
void enqueue(void *stream, std::function<void()> work);

// Card addresses fault on the host. This gives the second mapping of the same bytes, which only the stand-in uses.
char *reachable(const void *address);

// The tests read and set these. `controls.py` lists the same fields in the same order.
struct Controls {
  int64_t pinned_bytes, peak_pinned_bytes;
  int64_t queued_to_host, queued_to_card;  // bytes of non-blocking copies, which need pinned memory
  int64_t blocking_bytes;                  // of all other copies between host and card
  int64_t bytes_in_flight;                 // queued, but not yet moved
  int64_t refuses_pinning;
  int64_t is_busy;        // no event passes just because it is asked about
  int64_t sums_saturate;  // instead of wrapping round
};
extern Controls controls;
