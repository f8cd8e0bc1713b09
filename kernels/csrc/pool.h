// Threads that help the caller through a list of items.
//
// Each thread has a share of adjacent items, so what it prefetches is what it will need. One that
// has finished takes from the end of another's share. The caller waits only for items that were
// claimed, so a helper that the system does not schedule holds nothing up.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "kernels.h"

namespace kvrelay {

// One thread at a time may call into a pool.
class Pool {
 public:
  ~Pool() { resize(1); }

  // How many threads take part in a run, the caller included.
  int threads() const { return active_; }
  void resize(int most_threads);
  // Between runs: lets only this many take part. The others go to sleep.
  void limit(int threads) { active_ = std::min(threads, size()); }

  // Calls work(i) for every i below `items`, and returns when all are done. `work` must not throw.
  void run(Index items, const std::function<void(Index)>& work);

  // While one of these lives, helpers spin briefly between runs. Otherwise they sleep at once.
  class Step {
   public:
    explicit Step(Pool& pool);
    ~Step();

   private:
    Pool& pool_;
    unsigned float_mode_;
  };

 private:
  int size() const { return static_cast<int>(helpers_.size()) + 1; }
  void help(int number);
  void work_while_unclaimed(int number);
  bool spin_for_work(int number) const;

  // Read only by a thread that holds a claim, which keeps `run` from returning and changing them.
  const std::function<void(Index)>* work_ = nullptr;

  // The items that nobody has claimed yet.
  struct Span {
    uint32_t first, end;
  };
  struct alignas(64) Share {
    std::atomic<Span> unclaimed{Span{0, 0}};
    bool any() const;
    std::optional<Index> claim(bool own);
  };
  std::vector<Share> shares_{1};  // by thread; the caller's is the first

  alignas(64) std::atomic<Index> unfinished_{0};
  alignas(64) std::atomic<bool> in_step_{false};
  std::atomic<int> active_{1};
  std::atomic<int> callers_core_{-1};
  std::atomic<int> sleepers_{0};

  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::vector<std::thread> helpers_;
};

}  // namespace kvrelay
