// Divides a host's cores among the workers that are computing right now.
//
// Each worker has a slot in shared memory that says until when it counts as busy. Claims expire by
// themselves, so a worker that dies or freezes gives its cores up. No result depends on any of it.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>

namespace kvrelay {

class Neighbours {
 public:
  using Slot = std::atomic<int64_t>;
  static_assert(Slot::is_always_lock_free && sizeof(Slot) == sizeof(int64_t));

  Neighbours(Slot* slots, int count, int own, int cores)
      : slots_(slots), count_(count), own_(own), cores_(cores) {}

  // Claims a share for the next op, and returns how many threads that is.
  int claim() {
    const int64_t now = now_us();
    slots_[own_].store(now + kLongestOpUs, std::memory_order_relaxed);
    int busy = 1, rank = 0;
    for (int i = 0; i < count_; ++i) {
      if (i != own_ && slots_[i].load(std::memory_order_relaxed) > now) ++busy, rank += i < own_;
    }
    return std::max(1, cores_ / busy + (rank < cores_ % busy));
  }

  void release() { slots_[own_].store(now_us() + kLingerUs, std::memory_order_relaxed); }

 private:
  static constexpr int64_t kLongestOpUs = 1'000'000;
  // Covers the Python between two queues of a busy worker.
  static constexpr int64_t kLingerUs = 5'000;

  static int64_t now_us() {
    using namespace std::chrono;
    return duration_cast<microseconds>(steady_clock::now().time_since_epoch()).count();
  }

  Slot* slots_;
  int count_, own_, cores_;
};

}  // namespace kvrelay
