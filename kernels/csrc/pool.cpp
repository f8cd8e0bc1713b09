#include "pool.h"

#include <sched.h>

#include <chrono>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace kvrelay {
namespace {

constexpr std::chrono::microseconds kSpin{200};

// Subnormal floats, such as the weights of ignored tokens, cost x86 a hundred cycles each. Every
// thread must treat them alike, or a result would depend on which thread computed it.
#if defined(__x86_64__)
constexpr unsigned kFlushSubnormals = 0x9fc0;
unsigned swap_float_mode(unsigned mode) {
  const unsigned before = _mm_getcsr();
  _mm_setcsr(mode);
  return before;
}
void pause() { _mm_pause(); }
#else
constexpr unsigned kFlushSubnormals = 0;
unsigned swap_float_mode(unsigned) { return 0; }
void pause() {}
#endif

// Spins for a microsecond or so, then offers the core to whichever thread is being waited for.
template <class Ready> bool wait_a_moment(Ready ready) {
  for (int i = 0; i < 64; ++i) {
    if (ready()) return true;
    pause();
  }
  std::this_thread::yield();
  return false;
}

// A scheduler may wake a helper on its caller's core, and leave both there beside an idle one.
void leave_core(int core) {
  cpu_set_t allowed, others;
  if (core < 0 || sched_getcpu() != core || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
}

}  // namespace

Pool::Step::Step(Pool& pool) : pool_(pool), float_mode_(swap_float_mode(kFlushSubnormals)) {
  pool_.in_step_ = true;
}

Pool::Step::~Step() {
  pool_.in_step_ = false;
  swap_float_mode(float_mode_);
}

bool Pool::Share::any() const {
  const Span span = unclaimed;
  return span.first < span.end;
}

std::optional<Index> Pool::Share::claim(bool own) {
  for (Span span = unclaimed; span.first < span.end;) {
    const Span rest{span.first + own, span.end - !own};
    if (unclaimed.compare_exchange_weak(span, rest)) return own ? span.first : rest.end;
  }
  return std::nullopt;
}

void Pool::resize(int wanted) {
  if (wanted != size()) {
    {
      std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_all();
    for (std::thread& helper : helpers_) helper.join();
    helpers_.clear();
    stopping_ = false;
    active_ = 1;
    shares_ = std::vector<Share>(wanted);
    while (size() < wanted) helpers_.emplace_back([this, number = size()] { help(number); });
  }
  limit(wanted);
}

void Pool::run(Index items, const std::function<void(Index)>& work) {
  if (items <= 1 || active_ == 1) {
    for (Index i = 0; i < items; ++i) work(i);
    return;
  }
  if (const int core = sched_getcpu(); core != callers_core_) callers_core_ = core;
  work_ = &work;
  unfinished_ = items;
  for (Index i = 0, threads = active_; i < threads; ++i) {
    shares_[i].unclaimed = Span{uint32_t(items * i / threads), uint32_t(items * (i + 1) / threads)};
  }
  if (sleepers_ > size() - active_) {
    // Taking the mutex could mean waiting for a helper. Without it, one that is just falling asleep
    // may miss this run, which costs only its help.
    wake_.notify_all();
  }
  work_while_unclaimed(0);
  while (!wait_a_moment([this] { return unfinished_ == 0; })) {
  }
}

void Pool::work_while_unclaimed(int number) {
  Index done = 0;
  for (int i = 0, threads = active_; i < threads; ++i) {
    for (; const auto item = shares_[(number + i) % threads].claim(i == 0); ++done) (*work_)(*item);
  }
  if (done) unfinished_ -= done;
}

bool Pool::spin_for_work(int number) const {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  while (in_step_ && number < active_ && std::chrono::steady_clock::now() < deadline) {
    if (wait_a_moment([&] { return shares_[number].any(); })) return true;
  }
  return false;
}

void Pool::help(int number) {
  swap_float_mode(kFlushSubnormals);
  while (true) {
    while (spin_for_work(number)) {
      leave_core(callers_core_);
      work_while_unclaimed(number);
    }

    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, [&] { return stopping_ || shares_[number].any(); });
    --sleepers_;
    if (stopping_) return;
  }
}

}  // namespace kvrelay
