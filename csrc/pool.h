// The threads that run a step. The caller works too, and waits for tasks rather than for workers,
// so a worker that the system has put aside holds nobody up unless it holds a task.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace logprobe {

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int size() const { return size_; }

  // Calls body(task, thread) for each task below `count`. Each thread starts on a range of its
  // own, in order, so that it streams through memory; the idle take from the others' ends.
  template <class Body>
  void run(int count, Body body) {
    if (count <= 1 || size_ == 1) {
      for (int task = 0; task < count; ++task) body(task, 0);
    } else {
      dispatch(count, &body, [](void* state, int task, int thread) {
        (*static_cast<Body*>(state))(task, thread);
      });
    }
  }

  // Held for a step: a pool has one caller at a time.
  std::mutex turn;

 private:
  using Call = void (*)(void*, int, int);
  struct alignas(128) Range {
    std::atomic<uint64_t> bounds{0};  // The next task in the low half, the end in the high half.
  };

  void dispatch(int count, void* state, Call call);
  void drain(int thread);
  void work(int thread);
  void stop();

  const int size_;
  std::unique_ptr<Range[]> ranges_;
  std::vector<std::thread> workers_;
  // Read only by a thread that holds a task, and so never while they change.
  void* state_ = nullptr;
  Call call_ = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<uint32_t> round_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace logprobe
